"""Tensor and context parallelism divide the work, and a model that they would change is refused them."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from suite.batch.microbatch import lay_out
from suite.common.errors import ConfigError
from suite.config.layouts import check_layout
from suite.config.sections import Layout
from suite.hosted.check import check
from suite.hosted.compare import CPU, loaded_stage, sample_groups
from suite.hosted.packed import PackedContext
from suite.hosted.split_check import on_threads
from suite.hosted.tensor_parallel import split_stage
from suite.hosted.trace import trace
from suite.models.verdict import Verdict
from tests.support import hosted

pytestmark = pytest.mark.slow
BATCH = lay_out(sample_groups(), multiple=2, share_prefixes=True)


def counted_flops(stage, hidden):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        stage(PackedContext(BATCH, CPU), hidden)
    return counter.get_total_flops()


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "olmo3", "phi3"])
def test_two_ranks_do_half_the_arithmetic_each(family):
    """transformers' own plans repeat DeltaNet's scan, OLMo's and Phi-3's attention, and all of gpt-oss."""
    model = hosted.model(family)
    hidden = torch.randn(1, len(BATCH.tokens), model.config.hidden_size)
    stages = [loaded_stage(model, range(5), Verdict()) for _ in range(2)]
    whole = counted_flops(stages[0], hidden)

    def one_rank(ranks):
        split_stage(stages[ranks.rank], ranks, sequence_parallel=True)
        if ranks.rank == 0:  # one counter at a time, since its hooks are global
            return counted_flops(stages[0], hidden.chunk(2, dim=1)[0])
        with torch.no_grad():
            stages[1](PackedContext(BATCH, CPU), hidden.chunk(2, dim=1)[1])

    assert on_threads(2, one_rank)[0] == pytest.approx(whole / 2, rel=0.01)


def test_a_block_that_mixes_its_units_is_not_split(monkeypatch):
    def centred(self, x):
        inner = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(inner - inner.mean(-1, keepdim=True))

    monkeypatch.setattr(transformers.models.olmo2.modeling_olmo2.Olmo2MLP, "forward", centred)
    verdict = check(hosted.config("olmo2", num_hidden_layers=2).to_dict())
    assert verdict.packed and not verdict.no_context_parallel
    assert verdict.no_tensor_parallel == "its layers give other results when they are split"


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("lfm2", dict(layer_types=["conv", "full_attention"]), "its Lfm2ShortConv"),
        ("llama4_text", dict(attention_chunk_size=8, intermediate_size_mlp=16), "it runs one sequence at a time"),
    ],
)
def test_a_split_that_cannot_be_done_is_refused_with_a_layout_that_can(family, changes, reason):
    model = trace(hosted.config(family, num_hidden_layers=2, **changes).to_dict())
    for key in ("tensor_model_parallel_size", "context_parallel_size"):
        with pytest.raises(ConfigError, match=f"`{key}: 2` is not possible.* since {reason}.*A valid layout.*{key}=1"):
            check_layout(Layout(**{key: 2}), model, gpus=2)
