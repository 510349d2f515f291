"""Hosted experts and routers in this process, against transformers' eager code."""

import copy
import types

import pytest
import torch
import transformers

from suite.hosted import router_block
from suite.hosted.blocks import host
from suite.hosted.build import decoder_layers, meta_model
from suite.hosted.expert_block import is_experts
from suite.hosted.router_block import Routing
from suite.models.routers import Routers
from tests.support import gpu_branches, hosted

# Between them: softmax before and after the choice, sigmoids, groups, biases, and every layout of the experts.
MIXTURES = {
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "deepseek_v3": {},
    "glm4_moe": dict(n_group=1),  # whose top 2 within the one group looks like the choice
    "gpt_oss": {},
    "deepseek_v2": dict(topk_method="group_limited_greedy", num_key_value_heads=4),
    "nemotron_h": dict(layers_block_type=["moe"] * 5),
}
TOKENS = 11


def blocks(family, **overrides):
    """The last sparse block as transformers has it, and a hosted copy."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    model = hosted.model(family, **MIXTURES.get(family, {}) | overrides)
    for name, parameter in decoder_layers(model).named_parameters():
        if "experts" in name or "gate" in name or "router" in name:  # some start as zeros
            parameter.data += 0.1 * torch.randn_like(parameter)
    other = copy.deepcopy(model)
    host(other).context = types.SimpleNamespace(routing=None)
    return [
        [block for block in decoder_layers(each).modules() if any(map(is_experts, block.children()))][-1]
        for each in (model, other)
    ]


def run(block, routing=None, dtype=torch.float32):
    """The output, and every gradient."""
    if hasattr(block, "binding"):
        block.binding.context.routing = routing
    x, upstream = torch.randn(2, 1, TOKENS, 32, generator=torch.Generator().manual_seed(0)).bfloat16().to(dtype)
    out = block(x.requires_grad_())
    out = out[0] if isinstance(out, tuple) else out
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    return [out, *torch.autograd.grad(out, [x, *trained], upstream, materialize_grads=True)]


def replaying(chosen, **options):
    return Routing(replayed=chosen[:, None].expand(-1, 5, -1), **options)


def force(block, chosen):
    """Give transformers' experts this choice, with weights by each family's formula."""
    config, logits = block.experts.config, []
    router = block.router if hasattr(block, "router") else block.gate
    router.register_forward_hook(lambda _, __, out: logits.append(out[0]))

    def swap(_, given):
        sigmoid = hasattr(router, "e_score_correction_bias")
        weights = (logits[-1].sigmoid() if sigmoid else logits[-1].softmax(-1)).gather(1, chosen)
        if getattr(config, "norm_topk_prob", True) and config.model_type != "deepseek_v2":
            weights = weights / weights.sum(-1, keepdim=True)
        return given[0], chosen, weights * getattr(config, "routed_scaling_factor", 1)

    block.experts.register_forward_pre_hook(swap)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_block_equals_transformers_and_records_its_choice(family):
    reference, block = blocks(family)
    seen = []
    reference.experts.register_forward_pre_hook(lambda _, given: seen.append(given[1]))
    routing = Routing(recorded={})
    torch.testing.assert_close(run(block, routing), run(reference))
    choices = routing.choices(5)
    assert choices[:, block.layer_number].tolist() == seen[0].tolist()
    assert choices.shape[:2] == (TOKENS, 5) and not choices[:, 0].any()


@pytest.mark.parametrize("family", MIXTURES)
def test_a_replayed_choice_gets_the_routers_own_weights(family):
    """Experts 0 and 3 are in different groups, so that no grouped router would choose both."""
    reference, block = blocks(family)
    chosen = torch.tensor([[0, 3], [3, 1]] * TOKENS)[:TOKENS]
    force(reference, chosen)
    torch.testing.assert_close(run(block, replaying(chosen)), run(reference))


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_on_a_gpus_branches_two_passes_are_identical_and_unused_experts_get_zeros(family, monkeypatch):
    experts = "num_local_experts" if family == "gpt_oss" else "num_experts"
    reference, block = blocks(family, num_experts_per_tok=4, **{experts: 8})
    reference.load_state_dict(block.bfloat16().state_dict())
    chosen = torch.stack([torch.randperm(7)[:4] for _ in range(TOKENS)])  # never the last
    force(reference, chosen)
    with gpu_branches.simulated() as ran:
        monkeypatch.delattr("suite.device.kernels.plain_linear")  # for which the host would wait
        first, second = (run(block, replaying(chosen), torch.bfloat16) for _ in range(2))
    assert "_grouped_mm" in ran and "colliding 16-bit atomics" not in ran
    for got, again, want in zip(first, second, run(reference), strict=True):
        assert torch.equal(got, again)
        assert (got.float() - want).norm() < 0.025 * want.norm()


@pytest.mark.parametrize("float32", [False, True])
def test_a_float32_product_tells_apart_what_16_bits_make_a_tie(float32):
    _, block = blocks("gpt_oss")
    block.bfloat16().router.bias.data.fill_(512)  # where bfloat16 counts in fours
    x = torch.randn(1, TOKENS, 32).bfloat16()
    routing = block.binding.context.routing = Routing(float32, recorded={})
    assert block(x)[0].dtype == torch.bfloat16
    want = (x[0].double() @ block.router.weight.double().T).topk(2).indices
    assert torch.equal(routing.recorded[4], want) == float32


@pytest.mark.parametrize(
    ("family", "routers"),
    [
        ("qwen3_next", Routers(True, 2, True)),
        ("gpt_oss", Routers(True, 2, True)),
        ("deepseek_v3", Routers(True, 2, False)),
        ("minimax_m2", Routers(True, 2, False)),  # which is given its bias
        ("afmoe", Routers(True, 2, False)),  # which wants a batch dimension
        ("phimoe", Routers(True, None, True)),  # which takes one maximum after another
        ("olmo2", Routers()),
    ],
)
def test_what_a_router_allows_is_found_by_calling_it(family, routers):
    assert router_block.describe_routers(meta_model(hosted.config(family), torch.float32)) == routers
