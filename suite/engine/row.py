"""A microbatch on the device, as this rank's layers see it."""

import numpy as np
import torch
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams

from suite.batch.microbatch import Microbatch
from suite.device.device import Device
from suite.device.kernels import Rotary, Segments
from suite.engine.vocabulary import FusedLossGrad, TeacherLogits


def share(size: int, group: torch.distributed.ProcessGroup) -> range:
    """This rank's equal part of `range(size)`."""
    return range(size // group.size() * group.rank(), size // group.size() * (group.rank() + 1))


class PackedRow(PackedSeqParams):
    """It travels as Megatron's `packed_seq_params`, the one argument that reaches every layer, also when recomputing.

    Context parallelism gives each rank one stretch of the row, and sequence parallelism cuts that stretch again
    between the layers' tensor-parallel blocks.
    """

    teacher_states: torch.Tensor  # for a divergence: the teacher's hidden states at this rank's outputs
    teacher_head: torch.Tensor
    teacher_logits: TeacherLogits
    loss_grad: FusedLossGrad | None = None  # where the head can differentiate the loss as it goes

    def __init__(
        self,
        batch: Microbatch,
        device: Device,
        frequencies: torch.Tensor,
        dtype: torch.dtype,
        sequence_parallel: bool,
        balance_weight: float,
    ) -> None:
        super().__init__()
        self.batch = batch
        mine = share(len(batch.tokens), mpu.get_context_parallel_group())
        self.tokens = device.put(batch.tokens[mine.start : mine.stop])[None]
        self.rotary = Rotary(frequencies, device.put(batch.positions[mine.start : mine.stop]), dtype)
        self.segments = Segments.of(batch, device)

        outputs = np.flatnonzero((batch.reads >= mine.start) & (batch.reads < mine.stop))
        self.output_count = len(batch.reads)
        self.outputs = device.put(outputs)  # the ones that this rank computes
        self.reads = device.put(batch.reads[outputs] - mine.start)
        # The last layer's MLP runs only at these tokens, if that saves a tenth of them.
        read = np.union1d(batch.reads[outputs] - mine.start, [0])  # never empty
        self.read_tokens = device.put(read) if len(read) < 0.9 * len(mine) else None
        self.labels = device.put(batch.labels[outputs])

        if sequence_parallel:
            cut = share(len(mine), mpu.get_tensor_model_parallel_group())
            mine = mine[cut.start : cut.stop]
        self.experts = None if batch.experts is None else device.put(batch.experts[mine.start : mine.stop])
        self.real_tokens = batch.real_tokens
        self.local_real_tokens = min(max(batch.real_tokens - mine.start, 0), len(mine))
        self.balance_weight = balance_weight  # of the auxiliary loss, per real token
        self.balance_losses: dict[int, torch.Tensor] = {}  # by layer, so that recomputing counts once
