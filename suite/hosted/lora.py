"""LoRA beside the linear layers and the experts of a stage. Their blocks join the ranks' work, so it needs no more."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from suite.device import low_rank
from suite.hosted.stage import Stage
from suite.hosted.stored_names import StoredWeight
from suite.hosted.tensor_parallel import Linear
from suite.weights.adapters import Adapters, adapter_names

GroupedProduct = Callable[[Tensor, Tensor], Tensor]  # of each row with its expert's matrix
RandomState = Callable[[], contextlib.AbstractContextManager[Any]]


class Adapter(nn.Module):
    """PEFT's A is `down`, and its B is `up`. Leading dimensions are the experts'."""

    def __init__(self, weight: Tensor, transposed: bool, adapters: Adapters) -> None:
        super().__init__()
        *experts, outputs, inputs = weight.mT.shape if transposed else weight.shape
        self.down: Any = nn.Parameter(weight.new_zeros(*experts, adapters.rank, inputs))
        self.up: Any = nn.Parameter(weight.new_zeros(*experts, outputs, adapters.rank))
        self.scale = adapters.scale
        self.enabled = True
        self.eval()


class LinearAdapter(Adapter):
    """A layer that is split by rows splits B, and one that is split by columns splits A."""

    def __init__(self, linear: Any, transposed: bool, adapters: Adapters, own_random_state: RandomState) -> None:
        super().__init__(linear.weight, transposed, adapters)
        self.dropout = adapters.dropout
        # Ranks that hold the same input need the same mask.
        self._random_state: RandomState = contextlib.nullcontext
        share = getattr(linear.weight, "share", None)
        if share is None:
            self.down.partial_gradient = self.up.partial_gradient = getattr(linear.weight, "partial_gradient", False)
        elif share.dim == 0:
            self.up.share = share
            self.down.partial_gradient = True
        else:
            self.down.share = share
            self.up.partial_gradient = True
            self._random_state = own_random_state
        linear.lora = self
        if type(linear) is Linear:
            vars(linear).update(forward=functools.partial(self._in_place_of, linear, linear.forward))
        else:
            linear.register_forward_hook(self._add_to_output, prepend=True)  # before the ranks' outputs are joined

    def _in_place_of(self, linear: Linear, without_adapter: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """For a plain layer, whose own product can add the adapter's."""
        if not self.enabled:
            return without_adapter(x)
        out = self(x, linear.weight)
        return out if linear.bias is None or linear.defers_bias else out + linear.bias

    def _add_to_output(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self(inputs[0]) if self.enabled else output

    def forward(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """The adapter's term, or given the layer's `weight` the sum of both products."""
        if self.training and self.dropout:
            with self._random_state():
                inner = F.linear(F.dropout(x, self.dropout), self.down)
        elif weight is None:
            inner = F.linear(x, self.down)
        else:
            x, inner = low_rank.narrow(x, self.down)
        if weight is None:
            return F.linear(inner * self.scale, self.up)
        return low_rank.adapted_linear(x, weight, inner * self.scale, self.up)


class ExpertsAdapter(Adapter):
    """Each expert has factors of its own, on the rank that holds it."""

    def __init__(self, module: Any, name: str, adapters: Adapters) -> None:
        weight = getattr(module, name)
        super().__init__(weight, module.is_transposed, adapters)
        marks = {mark: value for mark, value in vars(weight).items() if mark in ("share", "allreduce")}
        vars(self.down).update(marks)
        vars(self.up).update(marks)
        module.add_module(f"{name}_lora", self)

    def add_to(self, output: Tensor, x: Tensor, product: GroupedProduct) -> Tensor:
        return output + self(x, product) if self.enabled else output

    def forward(self, x: Tensor, product: GroupedProduct) -> Tensor:
        down, up = self.down, self.up
        if padding := -up.size(-1) % 8:  # the grouped kernel needs rows of 16-byte multiples
            down = F.pad(down, (0, 0, 0, padding))
            up = F.pad(up, (0, padding))
        return product(product(x, down) * self.scale, up)


def attach(stage: Stage, adapters: Adapters, own_random_state: RandomState = contextlib.nullcontext) -> list[Adapter]:
    """The factors become weights of the stage. Under `own_random_state`, tensor-parallel ranks draw differently."""
    modules = dict(stage.model.named_modules())
    attached: dict[str, Adapter] = {}
    for path, weight in adapters.linears.items():
        if path in modules:
            attached[path] = LinearAdapter(modules[path], weight.transposed, adapters, own_random_state)
    for target in adapters.experts:
        path, _, name = target.rpartition(".")
        if path in modules:
            attached[target] = ExpertsAdapter(modules[path], name, adapters)

    shapes = adapters.factor_shapes()
    names = {parameter: name for name, parameter in stage.model.named_parameters()}
    for target, adapter in attached.items():
        for factor, stored in zip((adapter.down, adapter.up), adapter_names(target), strict=True):
            stage.stored[names[factor]] = [StoredWeight(stored, shapes[stored], 0)]
    return list(attached.values())
