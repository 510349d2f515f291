"""The train role and the teacher role on one worker: which models each holds."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.placement import Pool
from suite.config.sections import Layout, OptimizerSettings, PagingSettings
from suite.device.device import Device
from suite.device.pager import Pager
from suite.engine.kernel_check import check_kernels
from suite.engine.model import Model
from suite.engine.passes import TeacherHead, TeacherOutputs
from suite.engine.resident import FrozenModel, Learner
from suite.engine.saving import ranks_on_this_node
from suite.engine.trainer import Trainer
from suite.engine.vocabulary import TeacherLogits
from suite.models.architecture import SCORE_HEAD, Head
from suite.rpc.messages import Commit, Committed, Forward, Forwarded, Load, Save
from suite.weights.adapters import choose_adapters
from suite.weights.background import Writes, host_room
from suite.weights.folder import CRITIC, REFERENCE
from suite.weights.pieces import Piece, Pieces
from suite.weights.staging import Staging


class _Role:
    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        self._config = config
        self._load = load
        self._device = device
        self._pager = pager
        self._paging = paging
        self._dtype = device.dtype(config.model.torch_dtype)

    def _build(self, name: str, head: Head, layout: Layout, trained: bool) -> Model:
        architecture = run_architecture(self._config, self._load.models[name])
        check_kernels(self._device, self._dtype, architecture)
        adapters = choose_adapters(self._config.lora, architecture) if trained else None
        layout = layout if name == "policy" else layout.for_another(architecture.experts > 0)
        vocab = min(self._load.vocab, architecture.vocab)
        return Model(architecture, head, layout, self._dtype, self._device, vocab, adapters, frozen=not trained)

    def _frozen(self, name: str, layout: Layout, paged: bool | None) -> FrozenModel:
        model = self._build(name, "score" if name == "reward" else "lm", layout, trained=False)
        model.load(Path(self._load.models[name]))
        return FrozenModel(name, model, self._pager, bool(paged))


class TrainRole(_Role):
    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        super().__init__(config, load, device, pager, paging)
        self._models: dict[str, FrozenModel | Learner] = {}
        self._moving_reference: FrozenModel | None = None
        if config.algorithm.reference_sync:
            self._models["reference"] = self._moving_reference = self._load_moving_reference()
        elif "reference" in load.models:
            self._models["reference"] = self._frozen("reference", config.layout, paging.offload_model)
        self._writes: Writes | None = None
        self._staging = Staging(device)
        self._ranks_on_node = ranks_on_this_node()
        self._learners: dict[str, Learner] = {}  # by their folder in a checkpoint
        if config.inference:
            self._load_for_evaluation()
        else:
            self._load_for_training()
        self.teacher_outputs = TeacherOutputs()
        if config.algorithm.needs_teacher_states and self._models["policy"].model.chunks[-1].post_process:
            self.teacher_outputs.heads = {name: self._empty_teacher_head(name) for name in config.algorithm.teachers}

    def forward(self, command: Forward[Any]) -> Forwarded:
        distils = command.head_spec.kind == "divergence"
        return self._models[command.model].forward(command, self.teacher_outputs if distils else None)

    def mix_reference(self, share: float) -> None:
        assert self._moving_reference
        self._moving_reference.move_towards(self.policy, share, self._config.runtime.weight_bucket_bytes)

    def save(self, command: Save) -> None:
        room = host_room() // self._ranks_on_node
        writes = self._writes = Writes(Path(command.folder), command.overlap, self._staging, room)
        for name, learner in self._learners.items():
            folder = Path(command.folder, name)
            if command.optimizer:
                learner.save_optimizer(folder, writes)
            learner.save_weights(folder, self._config.runtime.weight_bucket_bytes, writes)
        if reference := self._moving_reference:
            reference.save_weights(Path(command.folder, REFERENCE), self._config.runtime.weight_bucket_bytes, writes)

    def commit(self, command: Commit) -> Committed:
        assert self._writes
        unwritten = self._device.put(np.array([not self._writes.written(command.wait)], np.int32))
        dist.all_reduce(unwritten)
        if unwritten.item():
            return Committed(done=False)
        writes, self._writes = self._writes, None
        writes.finish()
        return Committed(done=True, files=writes.files)

    def _load_for_training(self) -> None:
        config = self._config
        if critic := config.algorithm.critic:
            self._learner("critic", "score", config.optimizer.scaled_to(critic.lr), CRITIC)
        self.policy = self._learner("policy", config.algorithm.head, config.optimizer, "")
        self._models.setdefault("reference", self.policy)  # with its adapters off

    def _load_for_evaluation(self) -> None:
        heads: dict[str, Head] = {"policy": self._config.algorithm.head, "critic": "score"}
        for name in sorted(heads.keys() & self._load.models.keys()):
            model = self._build(name, heads[name], self._config.layout, trained=False)
            model.load(Path(self._load.models[name]), zeroed=(SCORE_HEAD,))
            self._models[name] = FrozenModel(name, model, self._pager, bool(self._paging.offload_model))

    def _load_moving_reference(self) -> FrozenModel:
        model = self._build("reference", "lm", self._config.layout, trained=False)
        saved = Path(self._load.checkpoint, REFERENCE) if self._load.checkpoint else None
        # A release without `sync_ref_model` saved none, and had not moved it.
        model.load(Path(self._load.models["reference"]), resume=saved if saved and saved.exists() else None)
        return FrozenModel("reference", model, self._pager, bool(self._paging.offload_model), constant=False)

    def _learner(self, name: str, head: Head, optimizer: OptimizerSettings, folder: str) -> Learner:
        config, source = self._config, Path(self._load.models[name])
        resume = Path(self._load.checkpoint, folder) if self._load.checkpoint else None
        model = self._build(name, head, config.layout, trained=True)
        # A critic's new head starts at zero, since random values would drown the first advantages.
        zeroed = (SCORE_HEAD,) if name == "critic" else ()
        model.load(source, config.run.seed, zeroed, resume)
        trainer = Trainer(model, optimizer, self._load.steps, config.run.seed, config.model.moe_aux_loss_coeff)
        prefix = f"{folder} " if folder else ""
        learner = Learner(prefix, trainer, self._pager, self._paging, resume)
        self._models[name] = self._learners[folder] = learner
        return learner

    def _empty_teacher_head(self, name: str) -> TeacherHead:
        student = self._models["policy"].model
        teacher = run_architecture(self._config, self._load.models[name])
        share = -(-student.architecture.vocab // student.layout.tp)
        first = share * mpu.get_tensor_model_parallel_rank()
        rows = range(first, min(first + share, self._load.vocab))
        head = torch.empty(len(rows), teacher.hidden, dtype=self._dtype, device=self._device.handle)
        pieces = [Piece(teacher.output_name, rows, range(teacher.hidden), head)]
        bias = None
        if teacher.logits.bias_name:
            bias = head.new_empty(len(rows))
            pieces.append(Piece(teacher.logits.bias_name, rows, range(1), bias))
        paged = bool(self._paging.offload_model or self._paging.offload_teacher_model)
        part = self._pager.add(f"{name} head", [head], paged=paged, constant=True)
        return TeacherHead(head, TeacherLogits(teacher.logits, bias), Pieces(pieces), part)


class TeacherRole(_Role):
    """The pool's teachers, and any reward model."""

    def __init__(
        self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings, pool: Pool
    ) -> None:
        super().__init__(config, load, device, pager, paging)
        layout = config.layout_of(pool.name)
        paged = paging.offload_teacher_model
        self.models = {name: self._frozen(name, layout, paged) for name in config.teachers_in(pool)}
        self.teacher_outputs = TeacherOutputs()

    def forward(self, command: Forward[Any]) -> Forwarded:
        return self.models[command.model].forward(command, self.teacher_outputs)
