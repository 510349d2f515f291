"""A model chunk whose layers are transformers' own, between the engine's embedding table and head."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from suite.batch.microbatch import Microbatch
from suite.data.image_processor import ImageProcessor
from suite.device.device import Device
from suite.engine.hosted_experts import routing_of, split_experts
from suite.engine.recompute import recompute, recomputed_runs
from suite.engine.row import PackedRow
from suite.hosted.build import allocate, meta_model, read_config
from suite.hosted.context_parallel import StretchContext
from suite.hosted.image_encoder import ImageEncoder
from suite.hosted.packed import PackedContext
from suite.hosted.ranks import Ranks
from suite.hosted.stage import Stage
from suite.hosted.stored_names import pieces_of
from suite.hosted.tensor_parallel import Linear, split_stage
from suite.models.traced import TracedArchitecture
from suite.weights.pieces import Piece


class HostedLayers(nn.Module):
    """It stands in for Megatron's TransformerBlock, so hidden states are [tokens, 1, hidden]."""

    layers = ()  # of Megatron, which its schedules look for

    def __init__(self, model: TracedArchitecture, own: range, config: Any, device: Device) -> None:
        super().__init__()
        self.architecture = model
        self.device = device
        whole = meta_model(read_config(json.loads(model.config)), config.params_dtype)
        self.stage = Stage(whole, own, device.handle, model.verdict)
        self.cp = Ranks(mpu.get_context_parallel_group())
        self.sp = Ranks(mpu.get_tensor_model_parallel_group()) if config.sequence_parallel else None
        self.encoder: ImageEncoder | None = None
        if model.tower and self.stage.first:
            self.encoder = ImageEncoder(whole, ImageProcessor(model.tower).inputs, device)
        self.keeps_copies = config.recompute_granularity != "selective"
        self.input_tensor: Tensor | None = None
        self._reported: list[Tensor] = []
        self._reported_last: list[Tensor] = []

        if model.verdict.packed:
            split_experts(self.stage)
        runs = recomputed_runs(self.stage.own_layers, config)
        recomputed = [layer for run in runs for layer in run]
        split_stage(self.stage, Ranks(mpu.get_tensor_model_parallel_group()), config.sequence_parallel, recomputed)
        for run in runs:
            recompute(run, self.stage.binding)
        if self.encoder and not self.sp:
            self.encoder.average_gradients(copies=config.tensor_model_parallel_size)
        allocate(self.stage, device.handle)
        self._transformers_modules = list(self.stage.modules())

    def train(self, mode: bool = True) -> "HostedLayers":
        """Only adapters take notice. A config's dropout is not applied, as in the rest of the suite."""
        super().train(mode)
        for module in self._transformers_modules:
            module.training = False
        return self

    def use_product(self, product: Callable[..., Tensor]) -> None:
        """In place of `F.linear`, in the linear layers that are trained."""
        for module in self.modules():
            if isinstance(module, Linear) and module.weight.requires_grad:
                vars(module).update(product=product)

    def allow_overlap(self, ddp: Any) -> None:
        """When it overlaps, DDP needs each parameter to report a gradient, and to be read only by its own module."""
        tower = self.encoder.modules if self.encoder else nn.ModuleList()
        if ddp.ddp_config.overlap_grad_reduce:
            trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
            in_tower = set(tower.parameters())
            self._reported = [parameter for parameter in trained if parameter not in in_tower]
            self._reported_last = [parameter for parameter in trained if parameter in in_tower]
        if not ddp.ddp_config.overlap_param_gather:
            return
        wait_for_parameters = ddp._make_forward_pre_hook()

        def wait_for_all(modules: list[nn.Module], *_: Any) -> None:
            for module in modules:
                wait_for_parameters(module)

        outside = dict.fromkeys(self.stage.modules())
        for layer in self.stage.own_layers:
            layer.register_forward_pre_hook(functools.partial(wait_for_all, list(layer.modules())))
            for module in layer.modules():
                outside.pop(module, None)
        # The final norm, whose weights are gathered last, waits for itself.
        with_matrices = [module for module in outside if any(p.dim() > 1 for p in module.parameters(recurse=False))]
        self.register_forward_pre_hook(functools.partial(wait_for_all, [*tower.modules(), *with_matrices]))

    def expect_images(self, batches: Sequence[Microbatch]) -> None:
        """Start loading those of a pass."""
        for batch in batches:
            if self.encoder and batch.images:
                numbers = batch.images.within(self._own_tokens(batch))
                self.encoder.loader.expect(batch.images.distinct[number] for number in numbers)

    def set_input_tensor(self, tensor: Tensor | None) -> None:
        self.input_tensor = tensor

    def forward(self, hidden_states: Tensor | None, *, packed_seq_params: PackedRow, **_: Any) -> Tensor:
        hidden = hidden_states if self.stage.first else self.input_tensor
        assert hidden is not None
        if self._reported_last:  # so that ranks with and without images reduce their gradients in one order
            hidden = _Output.apply(hidden, *self._reported_last)
        batch = packed_seq_params.batch
        features = self.encoder.features(batch.images, self._own_tokens(batch)) if self.encoder else None
        out = self.stage(self._context(packed_seq_params), hidden.transpose(0, 1), features)
        return _Output.apply(out.transpose(0, 1), *self._reported)

    def _own_tokens(self, batch: Microbatch) -> range:
        """The stretch of the row whose hidden states this rank holds between the layers."""
        own = self.cp.own(len(batch.tokens))
        cut = self.sp.own(len(own)) if self.sp else range(len(own))
        return own[cut.start : cut.stop]

    def _context(self, row: PackedRow) -> Any:
        tower = self.architecture.tower
        context: Any = PackedContext(row.batch, self.device, self.keeps_copies, two_way=bool(tower and tower.two_way))
        if self.cp.size > 1:
            context = StretchContext(context, self.cp)
        context.routing = routing_of(row, self.architecture)
        return context

    def pieces(self) -> Iterator[Piece]:
        for name, tensor in self.stage.weights().items():
            share = getattr(tensor, "share", None)
            is_expert = not getattr(tensor, "allreduce", True)
            duplicate = share is None and not is_expert and mpu.get_tensor_model_parallel_rank() > 0
            replica = mpu.get_expert_data_parallel_rank() if is_expert else mpu.get_data_parallel_rank(True)
            yield from pieces_of(tensor, self.stage.stored[name], share, duplicate=duplicate, replica=replica)


class _Output(torch.autograd.Function):
    """A copy, since Megatron frees a stage's output. Backward reaches these parameters through it, even unused ones."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *_: Tensor) -> Tensor:
        return hidden.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
