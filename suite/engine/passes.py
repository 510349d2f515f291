"""Running microbatches through Megatron's schedules, and the one adapter between them and a pure loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from suite.batch.microbatch import Microbatch, lay_out
from suite.common import heartbeat, phases
from suite.device.device import Device
from suite.device.flops import pass_flops
from suite.device.pager import PagedPart
from suite.engine.model import Model
from suite.engine.row import PackedRow
from suite.engine.vocabulary import FusedLossGrad, TeacherLogits
from suite.losses.loss import Outputs, Sums
from suite.rpc.messages import Forward, Forwarded
from suite.weights.pieces import Pieces


@dataclass(frozen=True)
class TeacherHead:
    """On the student's last stage: the rows of a teacher's head that match the student's own."""

    weight: Tensor
    logits: TeacherLogits
    pieces: Pieces
    part: PagedPart


@dataclass
class TeacherOutputs:
    """What passes from teachers to the student. The states wait in pinned host memory, by their sequence's place."""

    states: dict[int, Tensor] = field(default_factory=dict)
    undelivered: dict[int, dict[int, Tensor]] = field(default_factory=dict)  # the teachers', by batch
    heads: dict[str, TeacherHead] = field(default_factory=dict)  # by teacher

    @property
    def parts(self) -> list[PagedPart]:
        return [head.part for head in self.heads.values()]


def run_pass(
    model: Model,
    command: Forward[Any],
    teacher_outputs: TeacherOutputs | None = None,
    wrapped: Sequence[Any] = (),
    balance: float = 0.0,
) -> Forwarded:
    """Forward only; or also backward, given the chunks `wrapped` in DDP and the auxiliary loss's coefficient."""
    training = bool(wrapped)
    for chunk in model.chunks:
        chunk.train(training)
    for lora in model.loras:
        lora.enabled = command.model != "reference"
        lora.train(training or bool(command.dropout_step))
    work = _Pass(model, command, teacher_outputs or TeacherOutputs(), balance)
    layout = model.layout
    has_logits = command.head_spec.kind in ("logprobs", "divergence")
    has_lora = model.adapters is not None
    flops = sum(pass_flops(model.architecture, batch, has_logits, training, has_lora) for batch in work.batches)
    phases.count("flops", flops / (layout.tp * layout.cp * layout.pp))
    chunks = list(wrapped or model.chunks)
    with torch.set_grad_enabled(training):
        results = get_forward_backward_func()(
            forward_step_func=work.forward,
            data_iterator=[iter(range(len(work.batches))) for _ in chunks],
            model=chunks,
            num_microbatches=len(work.batches),
            seq_length=layout.tp * layout.cp,  # unused: the stages exchange their shapes
            micro_batch_size=1,
            forward_only=not training,
        )
    return work.collect(results)


class _Pass:
    def __init__(self, model: Model, command: Forward[Any], teacher_outputs: TeacherOutputs, balance: float) -> None:
        self.model, self.command, self.teacher_outputs = model, command, teacher_outputs
        # Only the last stage has results. Its ranks have the same ones, so only the first reports them.
        self.reports = mpu.get_tensor_model_parallel_rank() == mpu.get_context_parallel_rank() == 0
        multiple = model.layout.cp * (model.layout.tp if model.config.sequence_parallel else 1)
        readout = command.head_spec.readout
        share_prefixes = not model.architecture.experts  # routing is replayed and balanced for each group's own tokens
        self.batches = [lay_out(share.groups, readout, multiple, share_prefixes) for share in command.microbatches]
        model.expect_images(self.batches)
        model.expect_shapes(self.batches)
        self.balance_weight = balance / command.step_tokens
        self.balance_losses: list[dict[int, Tensor]] = []

    def forward(self, indices: Iterator[int], chunk: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        heartbeat.beat()
        model = self.model
        index = next(indices)
        batch = self.batches[index]
        sequence_parallel = model.config.sequence_parallel
        row = PackedRow(batch, model.device, model.frequencies, model.dtype, sequence_parallel, self.balance_weight)
        self.balance_losses.append(row.balance_losses)
        objective = None
        if getattr(chunk, "module", chunk).post_process:
            if head := self.teacher_outputs.heads.get(self.command.microbatches[index].teacher):
                row.teacher_states = self._teacher_states(index, row, head.weight)
                row.teacher_head, row.teacher_logits = head.weight, head.logits
            if self.command.loss and len(batch.lengths):
                objective = _Objective(self.command, index, batch, model.device)
                if torch.is_grad_enabled() and self.command.loss.fusable:
                    row.loss_grad = objective.loss_grad(row, whole=model.layout.cp == 1)
        return chunk(row, self.command.head_spec), lambda values: self._finish(values, index, objective)

    def _teacher_states(self, index: int, row: PackedRow, head: Tensor) -> Tensor:
        """The first of the ranks that share the microbatch has them, and hands them on."""
        states = head.new_empty(row.output_count, head.size(1))
        if not row.output_count:
            return states
        if self.reports:
            own = states.split(self.batches[index].lengths.tolist())
            for place, part in zip(self.command.microbatches[index].places, own, strict=True):
                part.copy_(self.teacher_outputs.states.pop(place), non_blocking=True)
        tp, cp = mpu.get_tensor_model_parallel_group(), mpu.get_context_parallel_group()
        if cp.size() > 1:
            if tp.rank() == 0:
                dist.broadcast(states, group=cp, group_src=0)
            states = states[row.outputs]
        if tp.size() > 1 and len(states):
            dist.broadcast(states, group=tp, group_src=0)
        return states

    def _finish(self, values: Tensor, index: int, objective: "_Objective | None") -> tuple[Tensor, int, Any]:
        """The loss is already divided by the whole step's denominator, so Megatron's token count goes unused."""
        command, batch = self.command, self.batches[index]
        if command.head_spec.kind == "hidden":
            if self.reports and len(batch.lengths):
                on_host = self.model.device.host_buffer(values.numel(), values.dtype).view(values.shape)
                states = on_host.copy_(values, non_blocking=True).split(batch.lengths.tolist())
                held = self.teacher_outputs.undelivered.setdefault(command.batch, {})
                held |= zip(command.microbatches[index].places, states, strict=True)
            return values.new_zeros(()), 0, values.new_zeros(0, dtype=torch.float32)
        if command.loss is None:
            column = 1 if command.head_spec.entropy else 0
            return values.new_zeros(()), 0, values if command.head_spec.kind == "embedding" else values[:, column]
        if objective is None:
            return values.sum(), 0, {}  # zero, but every parameter must still report a gradient
        total, metrics = objective(values)
        return total / command.denominator, 0, metrics | {"loss": (total, 0)}

    def collect(self, results: list[Any]) -> Forwarded:
        results = results if self.reports else []
        if self.command.loss is None:
            return Forwarded(outputs=[values.cpu().numpy() for values in results])
        results += [{"aux_loss": (loss, 0)} for losses in self.balance_losses for loss in losses.values()]
        entries = [(name, *mean) for metrics in results for name, mean in metrics.items()]
        sums: dict[str, tuple[float, float]] = {}
        if entries:
            totals = torch.stack([total.detach().float() for _, total, _ in entries]).tolist()
            for (name, _, count), total in zip(entries, totals, strict=True):
                before = sums.get(name, (0.0, 0.0))
                sums[name] = before[0] + total, before[1] + count
        return Forwarded(sums=sums)


class _Objective:
    """The loss of one microbatch, as a function of the head's outputs."""

    def __init__(self, command: Forward[Any], index: int, batch: Microbatch, device: Device) -> None:
        assert command.loss
        self._command, self._loss, self._batch = command, command.loss, batch
        arrays = command.microbatches[index].targets
        self._targets = self._loss.targets(**{name: device.put(array) for name, array in arrays.items()})
        self._lengths = device.put(batch.lengths)
        self._sequence = device.put(np.repeat(np.arange(len(batch.lengths)), batch.lengths))
        self._group = device.put(np.repeat(np.arange(len(batch.group_sizes)), batch.group_sizes))

    def __call__(self, values: Tensor) -> tuple[Tensor, Sums]:
        head_spec = self._command.head_spec
        entropy = None
        if head_spec.kind == "logprobs":
            entropy = values[:, 1] if head_spec.entropy else values[:, 1].detach()
        outputs = Outputs(
            values=values if head_spec.kind == "embedding" else values[:, 0],
            entropy=entropy,
            lengths=self._lengths,
            sequence=self._sequence,
            group=self._group,
            groups=len(self._batch.group_sizes),
            logprobs=values[:, 1] if head_spec.labels else None,
        )
        return self._loss(outputs, self._targets)

    def loss_grad(self, row: PackedRow, whole: bool) -> FusedLossGrad | None:
        """Any loss is a sum over sequences or groups, since microbatches may end at any. `whole`: the rank has all."""
        outputs, count = row.outputs, row.output_count

        def differentiate(own: Tensor) -> Tensor:
            values = own.new_zeros(count, own.size(1)).index_copy_(0, outputs, own).requires_grad_()
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(self(values)[0] / self._command.denominator, values)
            return gradient.index_select(0, outputs)

        if self._loss.per_token:
            return FusedLossGrad(differentiate, None)
        ends = np.cumsum(self._batch.lengths)
        if self._loss.whole_groups:
            ends = ends[np.cumsum(self._batch.group_sizes) - 1]
        return FusedLossGrad(differentiate, ends.tolist()) if whole else None
