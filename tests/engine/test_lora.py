import itertools

import peft
import pytest
import torch

from suite.common.errors import ConfigError
from tests.support import collectives, nccl_replay, parity
from tests.support.harness import layout, train

LORA = dict(tuner_type="lora", lora_rank=4, lora_alpha=6)
FULL = dict(recompute_granularity="full")
CASES = {
    "one": ("llama", "grpo", layout()),
    "tp2": ("qwen2", "sft", layout(tp=2, target_modules=["q_proj", "v_proj", "linear_fc2"])),
    "tp2-sp-apart": ("qwen3", "grpo", layout(tp=2, sequence_parallel=True, **FULL) | {"rollout": {"gpus": 1}}),
    "tp4-beyond-kv-heads": ("llama", "sft", layout(tp=4)),
    "interleaved-dp2-overlap": ("llama", "grpo", layout(pp=2, vpp=2, dp=2, overlap_param_gather=True, **FULL)),
    "cp2": ("mistral", "grpo", layout(cp=2)),
    "tp2-ep2": ("qwen3_moe", "grpo", layout(tp=2, ep=2)),
    "tp2-pp2-dp2": ("mixtral", "sft", layout(tp=2, pp=2, dp=2, ep=2)),
}
IN_CI = {"strict-one", "strict-tp2", "plain-interleaved-dp2-overlap", "plain-cp2", "plain-tp2-pp2-dp2"}


def cases():
    for mode, name in itertools.product(["plain", "strict"], CASES):
        marks = [] if name == "one" else [pytest.mark.slow]
        if f"{mode}-{name}" not in IN_CI:
            marks.append(pytest.mark.thorough)
        yield pytest.param(name, mode == "strict", id=f"{mode}-{name}", marks=marks)


@pytest.mark.parametrize(("case", "strict"), list(cases()))
def test_lora_equals_peft(tmp_path, tiny_model, case, strict):
    family, recipe, settings = CASES[case]
    trace = train(tmp_path, tiny_model(family), strict, probes=[collectives.PROBE], recipe=recipe, **LORA, **settings)
    nccl_replay.check(trace)
    ids = torch.arange(3, 30)[None]
    want = parity.assert_matches(trace)(ids).logits
    assert (want - parity.load(tiny_model(family))(ids).logits).abs().max() > 0.1

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(trace.checkpoint)
    torch.testing.assert_close(adapted(ids).logits, want, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        parity.load(f"{trace.checkpoint}-merged")(ids).logits, adapted(ids).logits, atol=2e-5, rtol=0
    )
    assert "reference weights" not in trace.events()[-1]["parts"]
    assert recipe == "sft" or max(trace.column("logprob_gap")) < 1e-4


def test_only_the_adapters_are_published_after_the_first_time(tmp_path, tiny_model):
    trace = train(tmp_path, tiny_model(), recipe="grpo", rollout={"gpus": 1}, replica_failover=False, **LORA)
    sent = [event["sent"] for event in trace.events() if event["moment"] == "after publish"]
    base, adapters = (
        sum(w.nbytes for w in parity.read_weights(folder).values()) for folder in (tiny_model(), trace.checkpoint)
    )
    assert sent == [base + adapters, adapters]
    failing_alone = train(tmp_path / "alone", tiny_model(), recipe="grpo", rollout={"gpus": 1}, **LORA)
    assert failing_alone.column("published_bytes") == [adapters] * 2 and failing_alone.completions == trace.completions


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_dropout_replays_under_recomputation(tmp_path, tiny_model, sequence_parallel):
    common = LORA | layout(tp=2, sequence_parallel=sequence_parallel, train_iters=3)
    plain, recomputed, without = (
        train(tmp_path / str(index), tiny_model(), **common, **settings)
        for index, settings in enumerate([{"lora_dropout": 0.5}, {"lora_dropout": 0.5, **FULL}, {}])
    )
    assert recomputed.column("grad_norm") == pytest.approx(plain.column("grad_norm"), abs=1e-6)
    assert abs(plain.column("loss")[-1] - without.column("loss")[-1]) > 1e-4


def test_adapters_on_experts_are_refused(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match="experts take no adapters"):
        train(tmp_path, tiny_model("mixtral"), tuner_type="lora", target_modules=["up_proj"])
