"""Finding the tensors of a model that LoRA can adapt."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from suite.hosted.build import decoder_layers, tower_modules
from suite.hosted.stored_names import StoredWeight
from suite.models.held import HeldKind, HeldTensor


def held_tensors(model: Any, stored: dict[str, list[StoredWeight]]) -> dict[str, HeldTensor]:
    """Each of a whole meta model's tensors that is in `stored`."""
    in_layers = set(decoder_layers(model).modules())
    in_tower = [module for part in tower_modules(model).values() for module in part.modules()]
    in_layers.update(module for module in in_tower if type(module) is nn.Linear)
    found = {}
    for name, tensor in model.state_dict().items():
        if stored.get(name):
            module = model.get_submodule(name.rpartition(".")[0])
            kind = _kind(model, name, tensor.dim()) if module in in_layers else "outside"
            transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            files_names = tuple(weight.name for weight in stored[name])
            found[name] = HeldTensor(kind, tuple(tensor.shape), files_names, transposed)
    return found


def _kind(model: Any, name: str, dimensions: int) -> HeldKind:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if hasattr(module, "is_transposed") and dimensions == 3:
        return "experts"
    if attribute != "weight" or not _is_linear(module):
        return "other"
    parent_path, _, child = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    if hasattr(parent, "D") and child in ("out_proj", "dt_proj"):
        return "other"  # Mamba's mixers read these weights without calling their layers, so PEFT refuses them too
    is_router = "router" in path or (child == "gate" and hasattr(parent, "experts"))
    return "router" if is_router else "linear"


def _is_linear(module: nn.Module) -> bool:
    """A subclass may do more than multiply, and an adapter beside it could then not be merged."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    weight = torch.tensor([[1.0, -2.0], [3.0, 5.0]], device="cpu")
    tensors = {name: weight.new_zeros(2) for name, _ in module.named_parameters()} | {"weight": weight}
    try:
        output = torch.func.functional_call(module, tensors, weight)
    except Exception:  # it depends on its sizes, or takes other arguments
        return False
    return isinstance(output, torch.Tensor) and torch.equal(output, weight @ weight.T)
