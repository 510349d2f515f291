"""Some consecutive layers of a hosted model: all that lies between its embedding table and its head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from suite.hosted.blocks import host
from suite.hosted.build import compute_buffers, decoder_layers
from suite.hosted.context import Context
from suite.hosted.stored_names import stored_weights
from suite.models.verdict import Verdict


class Stage(nn.Module):
    """The model's own forward runs on every stage, with stand-ins for the layers that are elsewhere.

    The caller holds the embedding table and the head. The parameters stay on meta until `build.allocate`.
    """

    def __init__(self, model: Any, own: range, device: torch.device, verdict: Verdict | None = None) -> None:
        super().__init__()
        self.verdict = verdict or Verdict()
        layers = decoder_layers(model)
        self.stored = stored_weights(model)
        compute_buffers(model, device)
        self.model, self.binding = model, host(model)
        self.first, self.last = own.start == 0, own.stop == len(layers)
        self.own_layers = [layers[number] for number in own]

        self._drop_other_stages_parts(layers)
        for number in range(own.start):
            layers[number] = _StandIn(layers[number], lambda hidden, *_, **__: hidden)
        for number in range(own.stop, len(layers)):
            layers[number] = _StandIn(layers[number], _leave)
        if not self.first:
            self.own_layers[0].register_forward_pre_hook(lambda _, given: (self._input, *given[1:]))
        _provide_embeddings(model.get_input_embeddings(), self._embeddings)
        model.set_output_embeddings(_StandIn(model.get_output_embeddings(), _leave))

    def forward(self, context: Context, hidden: Tensor) -> Tensor:
        """From the table's rows, or the stage before, to the next stage's input, or the head's: [1, tokens, hidden]."""
        self.binding.context = context
        self._input = hidden
        try:
            self.model(input_ids=context.tokens, position_ids=context.positions, use_cache=False)
        except _Left as left:
            return left.args[0]
        finally:
            del self._input
        raise RuntimeError(f"{type(self.model).__name__} never called its head")

    def weights(self) -> dict[str, Tensor]:
        """This stage's parameters and stored buffers, by their names in transformers' model."""
        return self.model.state_dict(keep_vars=True)

    def _embeddings(self, width: int) -> Tensor:
        return self._input if self.first else self._input.new_zeros(*self._input.shape[:2], width)

    def _drop_other_stages_parts(self, layers: nn.ModuleList) -> None:
        """What a decoder registers after its layers, the final norm above all, belongs to the last stage."""
        decoder = self.model.get_decoder()
        after = False
        for name, part in list(decoder.named_children()):
            if part is layers:
                after = True
            elif after and not self.last and list(part.parameters()):
                setattr(decoder, name, _StandIn(part, _leave))


class _Left(BaseException):
    """Ends the model's forward pass early, with the hidden states."""


def _leave(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    raise _Left(hidden)


class _StandIn(nn.Module):
    """It owns no weights, but answers for the module that it replaces, since some models look at their layers."""

    def __init__(self, replaced: nn.Module, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = forward
        self._replaced = [replaced]  # in a list, so that it is no submodule

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replaced[0], name)


def _provide_embeddings(table: Any, provide: Callable[[int], Tensor]) -> None:
    """Replace the lookup alone: a subclass of nn.Embedding may scale what it gives."""

    class Provided(nn.Embedding):
        def forward(self, _: Tensor) -> Tensor:
            return provide(self.embedding_dim)

    weight = table.weight.detach()
    del table.weight
    table.weight = weight  # no parameter, but its dtype may be asked for
    kind = type(table)
    table.__class__ = Provided if kind is nn.Embedding else type(kind.__name__, (kind, Provided), {})
