"""Each kind of block on a row with shared prefixes, against transformers' eager code on one sequence at a time."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.device import delta_rule, kernels
from suite.device.device import Device, simulation
from suite.hosted import pointwise_block, rotary_block
from suite.hosted.blocks import host
from suite.hosted.context import UnsupportedBlock
from suite.hosted.mask_rule import MaskRule
from suite.hosted.packed import PackedContext
from tests.support import gpu_branches, hosted
from tests.support.strict_device import DEVICE, StrictDevice

CPU = Device(torch.device("cpu"), gpu=False)
TWO_KINDS = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=8)
SHARED_KEYS = dict(num_kv_shared_layers=2, global_head_dim=32, hidden_size_per_layer_input=0)
ALIKE = ("qwen3_5_moe_text", "qwen3_next", "olmo3", "smollm3")  # on a GPU they take the paths of the others
ON_A_GPU = [pytest.param(family, marks=[pytest.mark.thorough] if family in ALIKE else []) for family in hosted.FAMILIES]


def groups_of(*shapes, stem=0):
    """Each shape is a prefix's length and its branches'. All but the last prefix start with one stem."""
    random = np.random.default_rng(0)

    def draw(size):
        return random.integers(3, 50, size, dtype=np.int32)

    starts = [draw(stem)] * (len(shapes) - 1) + [draw(0)]
    return [
        Group(np.concatenate([start, draw(prefix)]), [Branch(draw(size), np.ones(size, bool)) for size in sizes])
        for start, (prefix, sizes) in zip(starts, shapes, strict=True)
    ]


# Of depth 3. Some segments are shorter than a convolution, and the last tree's branches have depth 2.
TREE = groups_of((2, [7, 2, 11]), (9, [5, 8]), (1, [9, 3]), stem=17)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "_QUERY_BLOCK", 8)
    monkeypatch.setattr(delta_rule, "_CHUNK", 8)


def with_gradients(model, logits, groups):
    labels = np.concatenate([branch.tokens for group in groups for branch in group.branches])
    F.cross_entropy(logits.float(), torch.from_numpy(labels).long()).backward()
    return {"logits": logits} | {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def separately(model, groups=TREE):
    """A copy for each sequence, since dynamic RoPE remembers the longest that it has seen."""
    logits = []
    for group in groups:
        for branch in group.branches:
            tokens = torch.from_numpy(np.concatenate([group.prefix, branch.tokens[:-1]])).long()[None]
            fresh = copy.deepcopy(model, {id(each): each for each in model.parameters()})
            logits.append(fresh(tokens, use_cache=False).logits[0, len(group.prefix) - 1 :])
    return with_gradients(model, torch.cat(logits), groups)


def hosted_copy(model, dtype=torch.float32):
    model = copy.deepcopy(model)
    model.zero_grad()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.binding = host(model)
    return model


def logits_of(model, context):
    model.binding.context = context
    return model(input_ids=context.tokens, position_ids=context.positions, use_cache=False).logits[0]


def packed(model, groups=TREE, dtype=torch.float32, **options):
    model, batch = hosted_copy(model, dtype), lay_out(groups, share_prefixes=True)
    return with_gradients(model, logits_of(model, PackedContext(batch, CPU, **options))[batch.reads], groups)


def assert_close(got, want, tolerance=1e-4):
    """Each tensor relative to its own size, with a floor for the gradients that are 0 in theory."""
    assert got.keys() == want.keys()
    errors = {name: ((got[name] - each).norm() / each.norm().clamp(min=1e-3)).item() for name, each in want.items()}
    assert not {name: error for name, error in errors.items() if not error < tolerance}


@pytest.fixture
def gpu_kernels(monkeypatch):
    """The GPU's branches, with the compiled functions as they are written."""
    with gpu_branches.simulated() as ran, monkeypatch.context() as patch:
        patch.setattr(simulation, "compiler", lambda function: function)
        yield ran


@pytest.mark.parametrize("family", hosted.FAMILIES)
def test_a_prefix_tree_gives_what_separate_sequences_give(family):
    model = hosted.model(family)
    got = packed(model)  # first, so that the reference would show what hosting does to other models
    assert_close(got, separately(model))


@pytest.mark.parametrize("family", ON_A_GPU)
def test_it_does_on_a_gpus_branches_too(family, gpu_kernels):
    every_expert = dict(num_experts_per_tok=4, topk_group=2)  # in bfloat16, near ties would swap experts
    model = hosted.model(family, **every_expert)
    got = packed(model, dtype=torch.bfloat16, keeps_copies=False)
    recurrent = getattr(model.config, "layer_types", []).count("linear_attention")
    assert gpu_kernels.count("_flash_attention_backward") == 5 - recurrent
    assert gpu_kernels.count("chunk_gated_delta_rule") == 3 * recurrent  # one call for each depth
    assert_close(got, separately(model), tolerance=0.15)


OTHER_BLOCKS = {
    "a window that only the mask carries": ("phimoe", dict(num_hidden_layers=2)),
    "capped scores": ("gemma2", dict(num_hidden_layers=2, attn_logit_softcapping=0.1)),
    "heads too wide for the flash kernel": ("gemma3_text", dict(head_dim=264, query_pre_attn_scalar=264)),
    "keys that layers share": ("gemma4_text", hosted.ALTERNATING | SHARED_KEYS),
    "no keywords passed on": ("stablelm", dict(num_hidden_layers=2)),
    "DeltaNet with other projections": ("olmo_hybrid", TWO_KINDS | hosted.DELTA_NET),
    "Mamba-2": ("granitemoehybrid", TWO_KINDS | MAMBA),
    "a short convolution": ("lfm2", dict(num_hidden_layers=2, layer_types=["conv", "full_attention"])),
    "lightning attention, which has no convolution and returns a tuple": ("minimax", TWO_KINDS | dict(block_size=8)),
}


@pytest.mark.parametrize("case", OTHER_BLOCKS)
def test_other_kinds_of_block(case):
    family, overrides = OTHER_BLOCKS[case]
    model = hosted.model(family, **overrides)
    assert_close(packed(model, keeps_copies=False), separately(model))


@pytest.mark.parametrize("case", ["capped scores", "heads too wide for the flash kernel"])
def test_what_the_flash_kernel_cannot_do_is_right_on_a_gpu(case, gpu_kernels):
    family, overrides = OTHER_BLOCKS[case]
    model = hosted.model(family, **overrides)
    got = packed(model, dtype=torch.bfloat16)
    assert "_flash_attention_forward" not in gpu_kernels
    assert_close(got, separately(model), tolerance=0.15)


def with_a_tower(family, text, **vision):
    config = transformers.CONFIG_MAPPING[family](text_config=hosted.config(text).to_dict(), vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def test_text_is_right_in_models_that_also_take_images():
    """Gemma 3's mask is two-way within images, and Qwen3.5 has three positions for each token."""
    tower = dict(hidden_size=8, intermediate_size=8)
    gemma = with_a_tower("gemma3", "gemma3_text", num_hidden_layers=1, num_attention_heads=1, **tower)
    qwen = with_a_tower("qwen3_5", "qwen3_5_text", depth=1, num_heads=1, out_hidden_size=32, **tower)
    for model in (gemma, qwen):
        assert_close(packed(model), separately(model))


SPARSE = dict(num_hidden_layers=2, num_key_value_heads=4, head_dim=8, index_topk=4, index_head_dim=16, index_n_heads=2)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("llama4_text", dict(attention_chunk_size=8, intermediate_size_mlp=16), "cut into chunks"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "not causal|neither causal"),
        ("olmo2", dict(is_causal=False), "not causal"),
        ("glm_moe_dsa", SPARSE, "compute with the attention mask|`indices`"),
    ],
)
def test_attention_that_cannot_be_packed_is_refused(family, overrides, reason):
    with pytest.raises(UnsupportedBlock, match=reason):
        packed(hosted.model(family, **overrides))


def test_a_mask_with_a_rule_of_its_own_is_refused():
    def even_keys(batch, head, query, key):
        return key % 2 == 0

    with pytest.raises(UnsupportedBlock, match="neither causal nor a sliding window"):
        MaskRule(masking_utils.and_masks(masking_utils.causal_mask_function, even_keys)).window()


def test_an_unknown_keyword_is_refused():
    model, context = hosted_copy(hosted.model("olmo2")), PackedContext(lay_out(TREE), CPU)
    model.binding.context = context
    with pytest.raises(UnsupportedBlock, match="`indices`"):
        model(input_ids=context.tokens, position_ids=context.positions, use_cache=False, indices=context.positions)


DYNAMIC = hosted.ROPE | dict(rope_type="dynamic", factor=4.0)
BY_LENGTH = {
    "phi3": dict(original_max_position_embeddings=12),
    "olmo2": dict(max_position_embeddings=12, rope_parameters=DYNAMIC),
    "gemma3_text": dict(
        max_position_embeddings=12, rope_parameters=dict(sliding_attention=hosted.ROPE, full_attention=DYNAMIC)
    ),
}


@pytest.mark.parametrize("family", BY_LENGTH)
def test_a_long_sequence_does_not_change_the_others_frequencies(family):
    model = hosted.model(family, **BY_LENGTH[family])
    groups = groups_of((4, [26]), (4, [9]), (4, [10]), (3, [2, 7]))  # 29, 12 and 13 tokens are fed
    assert rotary_block.length_limit(model) == 12
    assert_close(packed(model, groups), separately(model, groups))


def test_a_tree_tells_where_each_of_its_segments_ends():
    """A sampler goes on from there."""
    batch = lay_out(TREE, share_prefixes=True)
    tree, tokens = PackedContext(batch, CPU).tree, len(batch.tokens)
    torch.manual_seed(0)
    inputs = [*torch.randn(3, tokens, 2, 4), -0.1 * torch.rand(tokens, 2), torch.rand(tokens, 2)]
    x = torch.randn(tokens, 5)
    ends = zip(tree.last_states(tree.scan(*inputs)[1]), tree.last_inputs(x, 3), strict=True)
    for history, (state, last) in zip(np.split(batch.key_index, batch.key_bounds[1:-1]), ends, strict=True):
        alone = delta_rule.scan(*(each[history] for each in inputs), None, delta_rule.Runs.of([len(history)], CPU))
        torch.testing.assert_close([state, last], [alone[1][0], F.pad(x[history], (0, 0, 3, 0))[-3:]])


def test_latent_attention_needs_only_its_latent():
    class FromLatent(PackedContext):
        def attend(self, spec, q, k, v):
            latent = spec.latent
            assert latent.keys.shape == (len(q), 1, 16 + 8)
            return latent.output(super().attend(spec, latent.queries(q), latent.keys, latent.values))

    model, batch = hosted_copy(hosted.model("deepseek_v3")), lay_out(TREE)
    torch.testing.assert_close(logits_of(model, FromLatent(batch, CPU)), logits_of(model, PackedContext(batch, CPU)))


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "phi3"])
def test_the_host_never_waits(family):
    batch = lay_out(TREE + groups_of((1, [40])), share_prefixes=True)
    model = hosted.model(family, **dict(original_max_position_embeddings=38) if family == "phi3" else {})
    with StrictDevice() as gpu:
        model = hosted_copy(model.to(DEVICE))
        gpu.reset()
        logits_of(model, PackedContext(batch, Device(DEVICE, gpu=False))).sum().backward()
        assert not gpu.syncs


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor):
            self.size = max(self.size, out.numel())
        return out


def saved_bytes(model, length):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logits_of(model, PackedContext(lay_out(groups_of((1, [length]))), CPU))
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def test_capped_scores_take_memory_in_proportion_to_the_length(monkeypatch):
    monkeypatch.setattr(kernels, "_QUERY_BLOCK", 32)
    model = hosted_copy(hosted.model("gemma2", num_hidden_layers=2))
    with LargestTensor() as largest:
        long = saved_bytes(model, 512)
    assert largest.size < 512 * 512
    assert long < 2.05 * saved_bytes(model, 256)


@pytest.mark.parametrize("family", hosted.FAMILIES)
def test_every_norm_and_dense_mlp_gets_its_lean_version(family):
    model = hosted.model(family)
    lean = {module for module in model.modules() if pointwise_block.lean_forward(module)}
    by_name = {module for module in model.modules() if type(module).__name__.endswith(("Norm", "NormGated", "MLP"))}
    assert lean == {module for module in by_name if not hasattr(module, "experts")}


def test_lean_versions_save_what_a_hand_count_allows(gpu_kernels):
    """A Llama layer keeps 4 hidden states, q and the attention's output, k and v, and 3 of the MLP's inner states."""
    one, two = (hosted_copy(hosted.model("llama", num_hidden_layers=n, head_dim=8), torch.bfloat16) for n in (1, 2))
    sixteen_bit = 4 * 32 + 2 * 32 + 2 * 16 + 3 * 48
    float32 = 2 + 4  # each norm's scale, and each head's log-sum-exp
    assert (saved_bytes(two, 64) - saved_bytes(one, 64)) // 64 == 2 * sixteen_bit + 4 * float32


def test_modules_that_only_look_like_a_norm_or_a_gated_mlp_stay_as_they_are():
    layer = hosted.model("olmo2").model.layers[0]

    class Centred(type(layer.post_attention_layernorm)):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    class EpsilonOutside(Centred):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)

    class Clamped(type(layer.mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-100, 100))

    exact_gelu = type(layer.mlp)(hosted.config("olmo2", hidden_act="gelu"))
    for module in (Centred(32), EpsilonOutside(32), Clamped(hosted.config("olmo2")), exact_gelu):
        assert pointwise_block.lean_forward(module) is None
