"""Some consecutive layers of a hosted model: all that lies between its embedding table and its head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from suite.hosted.blocks import host, host_in_turn
from suite.hosted.build import compute_buffers, decoder_layers, freeze, release, tower_modules
from suite.hosted.context import Context
from suite.hosted.image_encoder import ImageFeatures
from suite.hosted.stand_ins import StandIn, leave, passing_on, run_until_left, with_hidden_states
from suite.hosted.stored_names import stored_weights
from suite.models.verdict import Verdict


class Stage(nn.Module):
    """The model's own forward runs on every stage, with stand-ins for the layers that are elsewhere.

    It takes over a model from `build.meta_model`, whose weights stay on meta until `build.allocate`.
    The caller holds the embedding table and the head.
    """

    def __init__(self, model: Any, own: range, device: torch.device, verdict: Verdict | None = None) -> None:
        super().__init__()
        layers = decoder_layers(model)
        self.model = model
        self.verdict = verdict or Verdict()
        self.first = own.start == 0
        self.last = own.stop == len(layers)
        self.own_layers = [layers[number] for number in own]
        self.stored = stored_weights(model)

        compute_buffers(model, device)
        freeze(model, self.verdict.untrained)
        self.binding = host(model) if self.verdict.packed else host_in_turn(model, self.verdict.attention)
        self._keep_only(own, layers, device)
        self._features: ImageFeatures | None = None
        if self.first and tower_modules(model):
            model.get_decoder().register_forward_pre_hook(self._show_images, with_kwargs=True)

    def forward(
        self, context: Context, hidden: Tensor, features: ImageFeatures | None = None, **keywords: Any
    ) -> Tensor:
        """From the table's rows, or the stage before, to the next stage's input, or the head's: [1, tokens, width].

        `keywords` are for the model, such as its own cache. With them, the model is given the tokens as they are.
        """
        self.binding.context = context
        self._features = features
        if keywords:
            return self._run(hidden, input_ids=context.tokens, **keywords)
        if self.verdict.packed:
            return self._run(hidden, input_ids=context.tokens, position_ids=context.positions)
        return self._run_in_turn(context, hidden)

    def weights(self) -> dict[str, Tensor]:
        """This stage's parameters and stored buffers, by their names in transformers' model."""
        return self.model.state_dict(keep_vars=True)

    def _run_in_turn(self, context: Any, hidden: Tensor) -> Tensor:
        if context.segments.key_index is not None:
            raise ValueError("this model runs one sequence at a time, so its groups must be `unshared()`")
        lengths = context.segments.query_lengths
        sequences = zip(context.tokens.split(lengths, dim=1), hidden.split(lengths, dim=1), strict=True)
        return torch.cat([self._run(states, input_ids=tokens) for tokens, states in sequences], dim=1)

    def _run(self, hidden: Tensor, **keywords: Any) -> Tensor:
        is_tracked = hidden.requires_grad and torch.is_grad_enabled()
        self._input = hidden.clone() if is_tracked else hidden  # some models add to it in place
        try:
            out = run_until_left(self.model, **{"use_cache": False} | keywords)
        finally:
            del self._input
            self._features = None
        out = out.to(hidden.dtype)  # some models widen it, but the head and the pipeline have the run's precision
        return out if self.last else out.reshape(*hidden.shape[:2], -1)  # hyper-connections add a dimension

    def _keep_only(self, own: range, layers: nn.ModuleList, device: torch.device) -> None:
        model, outline = self.model, self.model.outline
        for number in range(own.start):
            layers[number] = StandIn(layers[number], passing_on(outline.tuple_size))
        for number in range(own.stop, len(layers)):
            layers[number] = StandIn(layers[number], leave)
        if not self.first:
            release(model, outline.before - outline.after, device)
            for path, module in tower_modules(model).items():
                model.set_submodule(path, StandIn(module, leave))
            self.own_layers[0].register_forward_pre_hook(self._take_input, with_kwargs=True)
        if not self.last:
            release(model, outline.after - outline.before, device)
        _provide_embeddings(model.get_input_embeddings(), self._embeddings, device)
        head = model.get_output_embeddings()
        release(head, dict(head.named_parameters()), device)
        head.forward = leave

    def _take_input(self, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        return with_hidden_states(self._input, args, keywords)

    def _show_images(self, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        if self._features is None:
            return args, keywords
        return args, keywords | self._features.for_decoder(keywords["inputs_embeds"])

    def _embeddings(self, width: int) -> Tensor:
        return self._input if self.first else self._input.new_zeros(*self._input.shape[:2], width)


def _provide_embeddings(table: nn.Embedding, provide: Callable[[int], Tensor], device: torch.device) -> None:
    """Replace the lookup alone: a subclass of nn.Embedding may scale what it gives."""

    class Provided(nn.Embedding):
        def forward(self, _: Tensor) -> Tensor:
            return provide(self.embedding_dim)

    release(table, ["weight"], device)
    kind = type(table)
    table.__class__ = Provided if kind is nn.Embedding else type(kind.__name__, (kind, Provided), {})
