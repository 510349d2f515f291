"""The planner's tensors and times beside those of the run on meta tensors, for real-size examples and variations."""

from suite.memory.rank import ranks
from suite.timing.passes import Text, microbatch_seconds, update_seconds
from suite.timing.rates import Rates
from tests.support.cost.command import ONE_STAGE, loaded
from tests.support.cost.ledger import GPUS_PER_NODE
from tests.support.cost.rank import measure

TOLERANCE, TIME_TOLERANCE = 0.1, 0.2
GRPO, GKD, MOE = "qwen3_8b_grpo", "qwen3_32b_to_8b", "qwen3_30b_a3b_grpo"
HYBRID, SINKS = "qwen3_5_9b_grpo", "gpt_oss_20b_grpo"
_PIPELINE = "train.pipeline_model_parallel_size=2"
_DISTILLED_ON_8 = "train.gpus=8 train.tensor_model_parallel_size=2"
_INTERLEAVED = f"{_PIPELINE} train.virtual_pipeline_model_parallel_size=2"
# An example, and overrides.
CASES = {
    "8b": (GRPO, ""),
    "gkd": (GKD, ""),
    "30b": (MOE, ""),
    "qwen3.5": (HYBRID, ""),
    "gpt-oss": (SINKS, ""),
    "qwen3.5-pp2-lora": (HYBRID, f"{_PIPELINE} train.sequence_parallel=false tuner_type=lora beta=0.04"),
    # No formula was written against the variations from here on. If one is, move it up and add another.
    "8b-tp4-cp2": (
        GRPO,
        "train.gpus=16 train.tensor_model_parallel_size=4 train.context_parallel_size=2 max_completion_length=24000",
    ),
    "8b-lora-interleaved": (
        GRPO,
        f"train.gpus=16 {_INTERLEAVED} tuner_type=lora lora_rank=32 max_completion_length=9000",
    ),
    "gkd-recompute": (
        GKD,
        f"{_DISTILLED_ON_8} recompute_granularity=full teacher.sequence_parallel=true max_completion_length=14000",
    ),
    "30b-tp1-ep16": (MOE, f"{ONE_STAGE} train.expert_model_parallel_size=16 beta=0.04"),
    "30b-recompute": (
        MOE,
        f"{ONE_STAGE} train.tensor_model_parallel_size=4 recompute_granularity=full max_completion_length=30000",
    ),
    "qwen3.5-tp2-pp4": (
        HYBRID,
        "train.tensor_model_parallel_size=2 train.pipeline_model_parallel_size=4 train.sequence_parallel=false beta=1",
    ),
    "gpt-oss-cp2-recompute": (
        SINKS,
        "train.context_parallel_size=2 recompute_granularity=full max_completion_length=30000",
    ),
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


def compare(name, only_stage=None):
    """For each pool and pipeline stage, what was counted, and the counted and planned bytes and seconds."""
    example, overrides = CASES[name]
    with loaded(example, overrides.split()) as (config, models):
        return {
            f"{pool.name} {stage}": _compare_rank(measure(config, models, pool, stage), planned, pool)
            for pool in config.pools
            if config.pool_layout(pool)
            for stage, planned in enumerate(ranks(config, models, pool))
            if only_stage in (None, stage)
        }


def _compare_times(counted, planned, pool):
    """Of the microbatch that was counted, and of a dense model's full update without its paging."""
    rates, found = Rates.of(pool.slurm, GPUS_PER_NODE), {}
    for each in planned.passes:
        phase = counted["phases"][each.phase]
        text = Text(phase["tokens"], phase["scored_tokens"], phase["attended_pairs"] / phase["tokens"])
        seconds = microbatch_seconds(each.model, rates, text, each.reading, each.training)
        found[each.phase] = phase["microbatch"]["estimated_seconds"], seconds
        if each.training and not (each.model.lora or each.model.experts):
            once = [
                work["estimated_seconds"] for work in phase["once_a_step"]["operations"] if work["kind"] != "copies"
            ]
            found["update"] = sum(once), update_seconds(each.model, rates, pool.gpus, on_host=False)
    return found


def _compare_rank(counted, planned, pool):
    found = {
        name: (sum(counted["parts"].get(each, 0) for each in _PARTS[name]), part.size)
        for name, part in planned.parts.items()
        if name in _PARTS
    }
    for name, phase in counted["phases"].items():
        found[f"{name} activations"] = phase["activation_bytes"], planned.working(name)
    peaks = [planned.phases.get(name, 0) for name in (*counted["phases"], "update")]
    found["peak"] = max(phase["peak_bytes"] for phase in counted["phases"].values()), max(peaks)
    return counted, found, _compare_times(counted, planned, pool)


def _show(label, found, unit):
    """Return the largest error."""
    errors = {part: planned / counted - 1 for part, (counted, planned) in found.items()}
    listed = ", ".join(f"{part} {found[part][0] / unit:.2f} {error:+.1%}" for part, error in errors.items())
    print(f"{label}{listed}", flush=True)
    return max(map(abs, errors.values()))


def main(names):
    worst = worst_time = 0
    for name in names or CASES:
        for rank, (_, sizes, times) in compare(name).items():
            worst = max(worst, _show(f"{name:22}{rank:11}GiB: ", sizes, 2**30))
            worst_time = max(worst_time, _show(f"{'':33}estimated seconds: ", times, 1))
    print("Each figure is the counted one, and the plan's error.")
    print(f"The largest error is {worst:.1%} in memory, and {worst_time:.1%} in time.")
    return int(worst > TOLERANCE or worst_time > TIME_TOLERANCE)
