"""A verdict, put to a comparison that shares no weights, sizes, rows, cuts or arithmetic with the check's own.

transformers saves the model and its gradients, so both are read under the files' names.
"""

import itertools
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.device.device import Device, simulation
from suite.hosted.build import allocate, decoder_layers, meta_model, read_config
from suite.hosted.packed import PackedContext
from suite.hosted.published import PublishedFiles
from suite.hosted.shrink import shrink, with_layers
from suite.hosted.stage import Stage
from suite.hosted.stored_names import pieces_of
from suite.weights.pieces import Pieces, matrix_shape
from tests.support import gpu_branches
from tests.support.strict_device import DEVICE, StrictDevice

# Relative: of the loss, of each stored weight's largest gradient, and of the loss in bfloat16 on a simulated GPU.
LIMITS = {"loss": 1e-5, "gradient": 1e-3, "bfloat16": 1e-2}
CPU = Device(torch.device("cpu"), gpu=False)
EAGER = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
LAYERS = 8
# Half as large again as the check's sizes: the width, the heads, the MLPs, the experts, the windows and the budgets.
RESIZED = (
    r"hidden_size$|n_embd|d_model|embed.*dim$|emb_dim|embedding_size|lru_width|d_ssm|(?<!index_n_)(?<!_d_)heads?(_per_layer)?$"
    r"|intermediate_size|ffn_dim|(?<!shared)_experts$|sliding_window$|window_size|chunk_size|index_topk$|budget"
)


def gaps(fields, verdict, folder, seed=1):
    random = np.random.default_rng(seed)
    reference = _saved_model(fields, folder / "model", seed)
    groups = _groups(random)
    loss = _reference_loss(reference, groups)
    loss.backward()
    for parameter in reference.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    reference.save_pretrained(folder / "gradients")
    shutil.copy(folder / "model" / "config.json", folder / "gradients")  # some types are saved again as another
    expected = _read(folder / "gradients")
    buffers = _stored_buffers(reference, expected)
    expected = {name: gradient for name, gradient in expected.items() if name not in buffers and gradient.numel()}

    layers = len(decoder_layers(reference))
    allowed = [cut for cut in range(1, layers) if cut not in verdict.refused_cuts]
    cuts = sorted(random.permutation(allowed)[:2].tolist())
    ours, gradients = _staged(folder / "model", verdict, groups, [0, *cuts, layers])
    floor = 1e-3 * max(gradient.abs().max() for gradient in expected.values())
    errors = [
        (gradients.get(name, torch.zeros(1)).flatten() - gradient.flatten()).abs().max()
        / gradient.abs().max().clamp(min=floor)
        for name, gradient in expected.items()
    ]
    return {
        "loss": abs(ours / loss.item() - 1),
        "gradient": torch.stack(errors).max().item(),
        "bfloat16": _bfloat16_gap(folder / "model", verdict, groups, reference, loss.item()),
    }


def _bfloat16_gap(folder, verdict, groups, reference, exact):
    """Rounding alone moves the loss of some random models by 2%. Those are compared with transformers in bfloat16."""
    ours = _loss_on_a_simulated_gpu(folder, verdict, groups, len(decoder_layers(reference)))
    if (gap := abs(ours / exact - 1)) < LIMITS["bfloat16"]:
        return gap
    rounded = type(reference).from_pretrained(folder, **EAGER | {"dtype": torch.bfloat16})
    return abs(ours / _reference_loss(rounded, groups).item() - 1)


def agrees(found):
    return all(found[name] < limit for name, limit in LIMITS.items())


def _resized(value, name=""):
    if isinstance(value, dict):
        return {
            key: each if re.search("vision|audio", str(key)) else _resized(each, key) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_resized(each, name) for each in value]
    return value * 3 // 2 if type(value) is int and re.search(RESIZED, str(name)) else value


def _saved_model(fields, folder, seed):
    small = shrink(read_config(fields)).to_dict()
    config = read_config(small if small["model_type"] == "codegen" else _resized(small))  # its heads come in fours
    with torch.device("meta"):
        layers = len(decoder_layers(transformers.AutoModelForCausalLM.from_config(config, **EAGER)))
    torch.manual_seed(seed)
    try:
        model = transformers.AutoModelForCausalLM.from_config(with_layers(config, min(LAYERS, layers), layers), **EAGER)
        model(torch.tensor([[3, 4, 5]]), use_cache=False)
    except Exception:  # another field depends on the depth
        model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (name in parameters or tensor.dim() == 1):
            tensor += 0.05 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor -= 4  # a long memory
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **EAGER)


def _read(folder):
    """Only the tensors that transformers converts on loading come through the suite's own reader."""
    described = SimpleNamespace(config=(folder / "config.json").read_text(), embedding_name="", head_name="")
    files = PublishedFiles(folder, described)
    converted = {key for group in files._groups.values() for key in group.in_stacked_order()}
    plain = {key: tensor for key, tensor in load_file(folder / "model.safetensors").items() if key not in converted}
    return plain | {name: files.read(name) for name in files._groups}


def _stored_buffers(model, stored):
    """They were saved as they are, among the gradients."""
    buffers = [buffer for name, buffer in model.named_buffers() if name in model.state_dict()]
    return [name for name, tensor in stored.items() if any(torch.equal(tensor, buffer) for buffer in buffers)]


def _groups(random):
    """One sequence is longer than the 64 tokens that recurrent layers take at once, and one fits in any window."""

    def draw(size):
        return random.integers(3, 120, size, dtype=np.int32)

    def branch(size):
        return Branch(draw(size), np.append(random.random(size - 1) < 0.7, True))

    stem = draw(21)
    return [
        Group(np.append(stem, draw(5)), [branch(44), branch(1)]),
        Group(draw(1), [branch(3)]),
        Group(np.append(stem, draw(1)), [branch(9)]),
    ]


def _reference_loss(model, groups):
    total = 0
    for group in groups:
        for branch in group.branches:
            tokens = torch.tensor([*group.prefix, *branch.tokens]).long()
            logprobs = model(tokens[None], use_cache=False).logits[0].float().log_softmax(-1)
            places = len(group.prefix) + np.flatnonzero(branch.scored)
            total = total - logprobs[places - 1, tokens[places]].sum()
    return total


def _loss_on_a_simulated_gpu(folder, verdict, groups, layers):
    """It raises where CUDA would for a tensor's device or dtype."""
    with gpu_branches.simulated(), mock.patch.object(simulation, "compiler", lambda plain: plain), StrictDevice():
        loss, gradients = _staged(folder, verdict, groups, [0, layers], Device(DEVICE, gpu=False), torch.bfloat16)
        assert all(gradient.isfinite().all() for gradient in gradients.values()), "a gradient is not finite"
    return loss


def _staged(folder, verdict, groups, bounds, device=CPU, dtype=torch.float32):
    """The loss, and the gradients by stored name."""
    files = _read(folder)
    config = read_config(json.loads((folder / "config.json").read_text()))
    batch = lay_out([group.within_sharing_limit(verdict.sharing_limit) for group in groups], share_prefixes=True)
    context = PackedContext(batch, device)

    whole = meta_model(config, torch.float32)
    names = {parameter: name for name, parameter in reversed([*whole.named_parameters(remove_duplicate=False)])}
    head = whole.get_output_embeddings()
    ends = [names.get(each) for each in (whole.get_input_embeddings().weight, head.weight, head.bias)]
    verdict = replace(verdict, untrained=tuple(name for name in verdict.untrained if name in names.values()))
    stages = [
        Stage(meta_model(config, dtype), range(*own), device.handle, verdict) for own in itertools.pairwise(bounds)
    ]
    ends = [name and stages[0].stored[name][0].name for name in ends]
    outer = {name: files[name].to(device.handle, dtype).requires_grad_() for name in ends if name}
    table, weight, bias = (outer.get(name) for name in ends)

    pieces = []
    for stage in stages:
        allocate(stage, device.handle)
        pieces += [piece for name, tensor in stage.weights().items() for piece in pieces_of(tensor, stage.stored[name])]
    for piece in pieces:
        stored = files[piece.name]
        Pieces([piece]).write(piece.name, 0, stored.reshape(matrix_shape(stored.shape)))

    hidden = table[context.tokens]
    for stage in stages:
        hidden = stage(context, hidden)
    scale, cap = whole.outline.scale_and_cap
    logits = scale * F.linear(hidden[0, device.put(batch.reads)], weight, bias).float()
    logits = cap * torch.tanh(logits / cap) if cap else logits
    loss = F.cross_entropy(logits, device.put(batch.labels), reduction="sum")
    loss.backward()

    gradients = {name: tensor.grad for name, tensor in outer.items()}
    for piece in pieces:
        if piece.tensor.grad is not None:
            gradient = gradients.setdefault(piece.name, torch.zeros(matrix_shape(files[piece.name].shape)))
            rows, columns = (slice(each.start, each.stop) for each in (piece.rows, piece.columns))
            gradient[rows, columns] = piece.within(piece.tensor.grad.contiguous())
    return loss.item(), gradients
