"""Recording, replaying and balancing the choices of transformers' routers, whose own code still weighs them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from suite.hosted.build import decoder_layers
from suite.hosted.expert_block import is_experts
from suite.models.routers import Routers


@dataclass
class Routing:
    """What the caller wants of the routers in one forward pass. It is the context's `routing`."""

    float32: bool = False  # for the product that gives the logits
    replayed: Tensor | None = None  # [tokens, layers, top_k], with dense layers counted
    recorded: dict[int, Tensor] | None = None  # give an empty one, and read `choices` after the pass
    balance: Callable[[int, Tensor, Tensor], None] | None = None  # gets a layer's number, logits and choices

    def note(self, layer: int, chosen: Tensor) -> None:
        if self.recorded is not None:
            self.recorded[layer] = chosen

    def choices(self, layers: int) -> Tensor | None:
        """What was recorded, in the form of `replayed`. A dense layer has zeros."""
        if not self.recorded:
            return None
        dense = torch.zeros_like(next(iter(self.recorded.values())))
        return torch.stack([self.recorded.get(layer, dense) for layer in range(layers)], dim=1).to(torch.int16)


def host(layer: nn.Module) -> None:
    """Call it before the experts are split between ranks."""
    for router, experts in _routers(layer):
        if router is not None:
            router.forward = functools.partial(_route, router, router.forward, experts)


def _routers(layer: nn.Module) -> Iterator[tuple[Any, int]]:
    """For each set of experts, the router beside it, if any, and their number."""
    for block in layer.modules():
        children: dict[str, Any] = dict(block.named_children())
        for experts in filter(is_experts, children.values()):
            yield children.get("router", children.get("gate")), len(experts.down_proj)


def _route(router: Any, forward: Callable[..., Any], experts: int, *args: Any, **keywords: Any) -> Any:
    routing, layer = router.binding.context.routing, router.layer_number
    if routing is None or not (routing.float32 or routing.balance or routing.replayed is not None):
        return forward(*args, **keywords)
    replayed = None if routing.replayed is None else routing.replayed[:, layer].long()
    with _RouterCall(experts, routing.float32, replayed) as call:
        result = forward(*args, **keywords)
    if routing.balance:
        routing.balance(layer, call.logits, call.chosen)
    return result


class _RouterCall(TorchFunctionMode):
    """Within a router's forward, it stands in for the product with the experts' weights and for the top-k over them."""

    def __init__(self, experts: int, float32: bool = False, replayed: Tensor | None = None) -> None:
        super().__init__()
        self._experts = experts
        self._float32 = float32
        self._replayed = replayed
        self.logits: Tensor | None = None
        self.chosen: Tensor | None = None
        self.called: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        self.called.add(name)
        if function is F.linear and len(args[1]) == self._experts:
            if self._float32:  # recomputed, or each layer would keep a float32 copy of its input
                self.logits = checkpoint(_float32_linear, *args, use_reentrant=False, preserve_rng_state=False)
            else:
                self.logits = function(*args, **kwargs or {})
            return self.logits
        if name == "masked_fill" and self._replayed is not None and self.chosen is None:
            return args[0]  # it hides the groups that this pass would not choose, and so could zero a replayed weight
        if name == "topk" and args[0].shape[1:] == (self._experts,):
            if self._replayed is None:
                values, self.chosen = function(*args, **kwargs or {})
            else:
                self.chosen = self._replayed
                values = args[0].gather(1, self.chosen)
            return torch.return_types.topk((values, self.chosen))
        return function(*args, **kwargs or {})


def _float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


def describe_routers(model: Any) -> Routers:
    """Find what the routers of a whole meta model allow, by calling each of them. The model must not be hosted."""
    hidden = model.get_output_embeddings().in_features
    found = [list(_routers(layer)) for layer in decoder_layers(model)]
    calls = [_try_router(router, experts, hidden) for routers in found for router, experts in routers]
    if not calls or any(len(routers) > 1 for routers in found):
        return Routers()
    has_logits = all(call.logits is not None for call in calls)
    sizes = {None if call.chosen is None else call.chosen.size(1) for call in calls}
    top_k = sizes.pop() if len(sizes) == 1 else None
    by_softmax = all("softmax" in call.called and "sigmoid" not in call.called for call in calls)
    return Routers(has_logits, top_k, by_softmax)


def _try_router(router: Any, experts: int, hidden: int) -> _RouterCall:
    """Routers take their tokens with or without a batch dimension, and some take the experts' biases too."""
    for shape in [(2, hidden), (1, 2, hidden)] if router is not None else []:
        parameters = inspect.signature(router.forward).parameters
        biases = [torch.empty(experts, device="meta") for name in parameters if name.endswith("bias")]
        with contextlib.suppress(TypeError, ValueError, RuntimeError, AttributeError), _RouterCall(experts) as call:
            router(torch.empty(shape, device="meta"), *biases)
            return call
    return _RouterCall(experts)
