"""A model chunk whose layers are transformers' own, between the engine's embedding table and head."""

import json
from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from suite.device.device import Device
from suite.engine.row import PackedRow
from suite.hosted.build import allocate, meta_model, read_config
from suite.hosted.packed import PackedContext
from suite.hosted.stage import Stage
from suite.hosted.stored_names import pieces_of
from suite.models.traced import TracedArchitecture
from suite.weights.pieces import Piece


class HostedLayers(nn.Module):
    """It stands in for Megatron's TransformerBlock, so hidden states are [tokens, 1, hidden].

    A parameter that is split between ranks has a TensorShare as its attribute `share`.
    """

    layers = ()  # of Megatron, which its schedules look for

    def __init__(self, model: TracedArchitecture, own: range, config: Any, device: Device) -> None:
        super().__init__()
        self.device = device
        self.stage = Stage(meta_model(read_config(json.loads(model.config)), config.params_dtype), own, device.handle)
        allocate(self.stage, device.handle)
        self.input_tensor: Tensor | None = None

    def set_input_tensor(self, tensor: Tensor | None) -> None:
        self.input_tensor = tensor

    def forward(self, hidden_states: Tensor | None, *, packed_seq_params: PackedRow, **_: Any) -> Tensor:
        hidden = hidden_states if self.stage.first else self.input_tensor
        assert hidden is not None
        out = self.stage(PackedContext(packed_seq_params.batch, self.device), hidden.transpose(0, 1))
        return out[0, :, None].clone()  # Megatron frees a stage's output, which so must not be a view

    def pieces(self) -> Iterator[Piece]:
        for name, tensor in self.stage.weights().items():
            share = getattr(tensor, "share", None)
            is_expert = not getattr(tensor, "allreduce", True)
            duplicate = share is None and not is_expert and mpu.get_tensor_model_parallel_rank() > 0
            replica = mpu.get_expert_data_parallel_rank() if is_expert else mpu.get_data_parallel_rank(True)
            yield from pieces_of(tensor, self.stage.stored[name], share, duplicate=duplicate, replica=replica)
