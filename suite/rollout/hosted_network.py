"""transformers' own layers for inference on one device, with the same face as the hand-written Network."""

import json

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.common.errors import ConfigError
from suite.data.image_processor import ImageProcessor
from suite.device.device import Device
from suite.hosted import lora
from suite.hosted.build import allocate, meta_model, read_config
from suite.hosted.context import Context
from suite.hosted.image_encoder import ImageEncoder, ImageFeatures
from suite.hosted.lone_sequence import LoneSequence, use_own_attention
from suite.hosted.router_block import Routing
from suite.hosted.stage import Stage
from suite.hosted.stored_names import StoredWeight, pieces_of
from suite.models.traced import TracedArchitecture
from suite.rollout.contexts import DecodingContext, ExtendingContext, PrefillContext
from suite.rollout.kv_cache import Cache
from suite.rollout.prompts import Prompts
from suite.weights.adapters import Adapters
from suite.weights.pieces import Piece, Pieces


class HostedNetwork:
    def __init__(
        self,
        model: TracedArchitecture,
        adapters: Adapters | None,
        dtype: torch.dtype,
        device: Device,
        vocab: int | None = None,
        lender: Pieces | None = None,
    ) -> None:
        """Only the first `vocab` tokens can be sampled. With a `lender`, its weights are used where they lie."""
        self.model, self.dtype, self.device = model, dtype, device
        self.reports_experts = bool(model.experts and model.verdict.packed and model.routers.top_k)
        self._lender = lender
        self._pieces: list[Piece] = []

        whole = meta_model(read_config(json.loads(model.config)), dtype)
        self._stage = Stage(whole, range(model.layers), device.handle, model.verdict)
        if adapters:
            lora.attach(self._stage, adapters)
        if not model.cache_shape.paged:
            use_own_attention(self._stage)
        self._place_layers()
        self.encoder = ImageEncoder(whole, ImageProcessor(model.tower).inputs, device) if model.tower else None

        self._embedding = self._outer(model.embedding_name)
        self._head = (self._embedding if model.tied else self._outer(model.head_name))[:vocab]
        self._bias = self._outer(model.logits.bias_name)[:vocab] if model.logits.bias_name else None
        self.pieces = Pieces(self._pieces)

    def prefill(self, cache: Cache, prompts: Prompts) -> tuple[Tensor, Tensor | None]:
        """Give each completion a row of the cache. See `Network.prefill`."""
        if self.model.cache_shape.paged:
            batch, tower = prompts.batch, self.model.tower
            features = self.encoder.features(batch.images, range(len(batch.tokens))) if self.encoder else None
            kind = ExtendingContext if prompts.histories else PrefillContext
            context = kind(cache, prompts, self.device, two_way=bool(tower and tower.two_way))
            hidden, experts = self._packed(context, features)
        elif prompts.batch.images:
            raise ConfigError(
                f"The built-in sampler cannot show this model images: {self.model.cache_shape.why_not_paged}."
            )
        else:
            cached = not self.model.cache_shape.own_cache_problem
            cache.lone_sequence = LoneSequence(self._stage, self._embedding, prompts.longest.item(), cached)
            hidden, experts = self._alone(cache.lone_sequence, self.device.put(prompts.batch.tokens))
        return hidden[self.device.put(prompts.reads)], experts

    def decode(self, cache: Cache, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """One more token of each row of the cache."""
        if self.model.cache_shape.paged:
            return self._packed(DecodingContext(cache, tokens))
        return self._alone(cache.lone_sequence, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        transform = self.model.logits
        logits = F.linear(hidden, self._head, self._bias).float()
        if transform.softcap:
            return logits.mul_(transform.scale / transform.softcap).tanh_().mul_(transform.softcap)
        return logits if transform.scale == 1 else logits.mul_(transform.scale)

    def _packed(self, context: Context, features: ImageFeatures | None = None) -> tuple[Tensor, Tensor | None]:
        context.routing = self._routing()
        hidden = self._stage(context, F.embedding(context.tokens, self._embedding), features)[0]
        return hidden, context.routing.choices(self.model.layers)

    def _alone(self, sequence: LoneSequence, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        sequence.routing = self._routing()
        hidden = sequence.feed(tokens[None])
        experts = sequence.routing.choices(self.model.layers)
        return hidden, None if experts is None else experts[-len(tokens) :]

    def _routing(self) -> Routing:
        return Routing(self.model.float32_router, recorded={} if self.reports_experts else None)

    def _outer(self, name: str) -> Tensor:
        """A weight that the Stage leaves to its caller."""
        shape = self.model.weights[name]
        if self._lender:
            tensor = self._lender.view([name]).view(shape)
        else:
            tensor = torch.empty(shape, dtype=self.dtype, device=self.device.handle)
        self._pieces += pieces_of(tensor, [StoredWeight(name, shape, 0)])
        return tensor

    def _place_layers(self) -> None:
        stage = self._stage.requires_grad_(False)
        if self._lender:
            lent = {
                name: self._lender.view([weight.name for weight in stage.stored[name]]).view(tensor.shape)
                for name, tensor in stage.weights().items()
            }
            stage.model.load_state_dict(lent, assign=True)
        else:
            allocate(stage, self.device.handle)
        for name, tensor in stage.weights().items():
            self._pieces += pieces_of(tensor, stage.stored[name])
