"""A model in a worker, with its parts in the pager, and which of them each verb needs on the device."""

from pathlib import Path
from typing import Any

import torch

from suite.config.sections import PagingSettings
from suite.device.pager import PagedPart, Pager
from suite.engine import optimizer_state, saving
from suite.engine.model import Model
from suite.engine.passes import TeacherOutputs, run_pass
from suite.engine.trainer import Trainer
from suite.rpc.messages import Forward, Forwarded
from suite.weights.background import Writes
from suite.weights.folder import OPTIMIZER


class FrozenModel:
    """A reference, a teacher or a reward model."""

    def __init__(self, name: str, model: Model, pager: Pager, paged: bool, constant: bool = True) -> None:
        self.model, self._pager = model, pager
        self.weights = pager.add(f"{name} weights", model.parameters(), paged=paged, constant=constant)
        pager.need()  # makes room for the next model

    def forward(self, command: Forward[Any], teacher_outputs: TeacherOutputs | None = None) -> Forwarded:
        self._pager.need(self.weights, *(teacher_outputs.parts if teacher_outputs else []))
        return run_pass(self.model, command, teacher_outputs)

    @torch.no_grad()
    def move_towards(self, policy: "Learner", share: float, bucket_bytes: int) -> None:
        """Through whole rows of the weights, since the two may be cut differently."""
        self._pager.need(self.weights, *policy.weights())
        policy.trainer.settle()
        for bucket in policy.model.stream(self.model.shapes, bucket_bytes, everywhere=True):
            for name, first_row, rows in bucket:
                mixed = torch.zeros_like(rows)
                self.model.pieces.read(name, first_row, mixed)
                self.model.pieces.write(name, first_row, mixed.lerp_(rows, share))

    def save_weights(self, folder: Path, bucket_bytes: int, writes: Writes) -> None:
        self._pager.need(self.weights)
        folder.mkdir(exist_ok=True)
        saving.save_weights(self.model, folder, bucket_bytes, writes)


class Learner:
    """The policy or the critic. `prefix` starts the names of its parts."""

    def __init__(
        self, prefix: str, trainer: Trainer, pager: Pager, paging: PagingSettings, resume: Path | None
    ) -> None:
        self.trainer, self.model, self._pager = trainer, trainer.model, pager
        if resume and (resume / OPTIMIZER).exists():
            optimizer_state.load(trainer, resume / OPTIMIZER)
        trained, frozen = ([p for p in self.model.parameters() if p.requires_grad == flag] for flag in (True, False))
        model, optimizer = bool(paging.offload_model), bool(paging.offload_optimizer)
        self._trained = pager.add(f"{prefix}weights", trained, paged=model)
        self._frozen = pager.add(f"{prefix}frozen weights", frozen, paged=model, constant=True)
        self._gradients = pager.add(
            f"{prefix}gradients", trainer.gradient_buffers(), paged=model or optimizer, kept=False
        )
        self._optimizer = (
            pager.add(f"{prefix}main weights", trainer.main_weights(), paged=optimizer),
            pager.add(f"{prefix}optimizer state", trainer.moments(), paged=optimizer),
        )
        pager.need()

    def weights(self, everything: bool = True) -> list[PagedPart]:
        """Without adapters, a frozen tower is published and saved with the rest."""
        return [self._trained, self._frozen] if everything or not self.model.adapters else [self._trained]

    def forward(self, command: Forward[Any], teacher_outputs: TeacherOutputs | None = None) -> Forwarded:
        also = teacher_outputs.parts if teacher_outputs else []
        if command.step is None:
            self._pager.need(*self.weights(), *also)
            self.trainer.settle()
            self.trainer.seed_dropout(command.dropout_step)
            return run_pass(self.model, command, teacher_outputs)
        self._pager.need(*self.weights(), self._gradients, *also)
        result = self.trainer.backward(command, teacher_outputs)
        self._pager.need(*self.weights(), self._gradients, *self._optimizer)  # now that the activations are gone
        result.grad_norm, result.lr = self.trainer.update(command.step)
        if self._trained.paged:
            self.trainer.settle()  # before any verb can page the weights out
        return result

    def save_optimizer(self, folder: Path, writes: Writes) -> None:
        self._pager.need(*self._optimizer)
        optimizer_state.save(self.trainer, folder / OPTIMIZER, writes)

    def save_weights(self, folder: Path, bucket_bytes: int, writes: Writes) -> None:
        self._pager.need(*self.weights(everything=False))
        self.trainer.settle()
        saving.save_weights(self.model, folder, bucket_bytes, writes)
