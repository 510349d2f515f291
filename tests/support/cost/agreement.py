"""The planner's tensors beside those of the run on meta tensors, for the real-size examples and variations of them."""

from suite.memory.rank import ranks
from tests.support.cost.command import loaded
from tests.support.cost.rank import measure

TOLERANCE = 0.1
GRPO, GKD, MOE = "qwen3_8b_grpo", "qwen3_32b_to_8b", "qwen3_30b_a3b_grpo"
# An example, and overrides.
CASES = {
    "8b": (GRPO, ""),
    "8b-tp4-16k": (GRPO, "train.tensor_model_parallel_size=4 max_completion_length=16000"),
    "8b-pp2": (GRPO, "train.pipeline_model_parallel_size=2"),
    "8b-lora": (GRPO, "tuner_type=lora"),
    "8b-recompute": (GRPO, "recompute_granularity=full max_tokens_per_microbatch=32768"),
    "gkd": (GKD, ""),
    "gkd-cp2": (GKD, "train.context_parallel_size=2 teacher.tensor_model_parallel_size=4"),
    "30b": (MOE, ""),
    "30b-tp2-ep16": (MOE, "train.tensor_model_parallel_size=2 train.expert_model_parallel_size=16"),
}
# The pager's names for each of the planner's parts.
_PARTS = {
    "policy": ("weights", "frozen weights"),
    "policy gradients": ("gradients",),
    "policy optimizer": ("main weights", "optimizer state"),
    "reference": ("reference weights",),
    "teacher": ("teacher weights",),
    "teacher head": ("teacher head",),
}


def compare(name):
    """For each pool and pipeline stage, the counted and the planned bytes of each part and each phase."""
    example, overrides = CASES[name]
    with loaded(example, overrides.split()) as (config, models):
        return {
            f"{pool.name} {stage}": _compare_rank(measure(config, models, pool, stage), planned)
            for pool in config.pools
            if config.pool_layout(pool)
            for stage, planned in enumerate(ranks(config, models, pool))
        }


def _compare_rank(counted, planned):
    found = {
        name: (sum(counted["parts"].get(each, 0) for each in _PARTS[name]), part.size)
        for name, part in planned.parts.items()
        if name in _PARTS
    }
    for name, phase in counted["phases"].items():
        found[f"{name} activations"] = phase["activation_bytes"], planned.working(name)
    peaks = [planned.phases.get(name, 0) for name in (*counted["phases"], "update")]
    return found | {"peak": (max(phase["peak_bytes"] for phase in counted["phases"].values()), max(peaks))}


def main(names):
    worst = 0
    for name in names or CASES:
        for rank, found in compare(name).items():
            errors = {part: planned / counted - 1 for part, (counted, planned) in found.items()}
            listed = ", ".join(f"{part} {found[part][0] / 2**30:.2f} {error:+.1%}" for part, error in errors.items())
            print(f"{name:16}{rank:11}{listed}", flush=True)
            worst = max(worst, *map(abs, errors.values()))
    print(f"Each figure is the counted GiB, and the plan's error. The largest is {worst:.1%}.")
    return int(worst > TOLERANCE)
