"""What one worker holds: a device, a pager, and its share of every role of its pool."""

import itertools
import logging
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from suite.common.phases import count
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.sharing import both_whole, shares_weights
from suite.device import device, driver, rendezvous
from suite.device.pager import Pager
from suite.memory.communicators import Models, communicators
from suite.rollout.vllm_engine import import_vllm
from suite.rpc import messages
from suite.rpc.messages import Forward, Forwarded, Join, Load, Message, Probe, Probed, Publish
from suite.telemetry.worker_monitor import WorkerMonitor
from suite.weights import publish
from suite.weights.stream import stream_bytes
from suite.worker import bandwidth, checks
from suite.worker.rollout_role import BuiltInRole, RolloutRole, SharingRole, TeacherSampler, VllmRole
from suite.worker.store_client import StoreClient
from suite.worker.teacher_transfer import TeacherTransfer, first_train_rank

if TYPE_CHECKING:
    from suite.engine.model import Model
    from suite.engine.roles import TeacherRole, TrainRole

log = logging.getLogger(__name__)


class RoleHost:
    def __init__(self, pool: str, rank: int, address: str, monitor: WorkerMonitor) -> None:
        self._pool_name, self._rank = pool, rank
        self._address = address
        self._monitor = monitor
        self._links: dict[str, rendezvous.Link] = {}
        self._teacher_transfer: TeacherTransfer | None = None
        self._samplers: dict[str, RolloutRole | TeacherSampler] = {}
        self.train: TrainRole | None = None
        self.rollout: RolloutRole | None = None
        self.teacher: TeacherRole | None = None

    def handle(self, command: Message) -> Message:
        log.info("%s", type(command).__name__.lower())
        match command:
            case Probe():
                return self._probe(command)
            case Join():
                self._join(command)
            case Load():
                self._load(command)
            case messages.Generate() if command.model in self._samplers:
                return self._samplers[command.model].generate(command)
            case Forward():
                return self._forward(command)
            case Publish():
                self._publish(command)
            case messages.SendHead() if self._teacher_transfer:
                self._teacher_transfer.send_head(self.pager)
            case messages.Deliver() if self._teacher_transfer:
                self._teacher_transfer.deliver(command, self._rank)
            case messages.MixReference() if self.train:
                self.train.mix_reference(command.share)
            case messages.Save() if self.train:
                self.train.save(command)
            case messages.Commit() if self.train:
                return self.train.commit(command)
            case messages.Measure():
                return self._measure(command)
            case messages.Check():
                return checks.run(command.name, self._config, getattr(self, "_device", None))  # none before a Join
            case messages.Profile():
                pass  # the monitor does it
            case _:
                raise TypeError(f"the {self._pool_name} pool cannot {type(command).__name__}")
        self._device.synchronize()  # an idle worker must not be left inside a collective
        return messages.Done()

    def _probe(self, command: Probe) -> Probed:
        self._config = config = Config.model_validate_json(command.config)
        self._pool, runtime = config.pool(self._pool_name), config.runtime
        self._layout = config.pool_layout(self._pool)
        # The controller's deadlines come first and say more; this one is a backstop.
        longest = max(runtime.startup_timeout, runtime.stall_timeout, runtime.save_timeout)
        self._timeout = timedelta(seconds=60 + longest)
        if self._layout and self._layout.tp > 1:
            # Megatron overlaps a tensor-parallel collective with a product only if both launch in order.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        gpus = 0 if runtime.device == "cpu" else device.visible_gpus()
        self._hosts_vllm = config.uses_vllm and "rollout" in self._pool.roles
        if self._hosts_vllm:
            import_vllm(self._address)
        if self._layout:
            _import_engine(on_gpu=gpus > 0)
        why_no_gpus = None if gpus or runtime.device == "cpu" else driver.why_no_gpus()
        return Probed(gpus, device.versions(gpus > 0), why_no_gpus)

    def _join(self, command: Join) -> None:
        config, roles, rank = self._config, self._pool.roles, self._rank
        self._device = device.Device.select(command.gpu)
        self._monitor.start(config, self._device)
        self._memory_before_groups = rendezvous.memory_outside_torch(self._device)
        self.pager = Pager(self._device, int(config.paging.offload_bucket_mb * 2**20))
        store = self._store = StoreClient(command.store, self._timeout)

        def link(name: str, rank: int, size: int) -> None:
            staged = config.runtime.transport == "gloo"
            self._links[name] = rendezvous.Link(store, name, rank, size, self._device, staged, self._timeout)

        if self._layout or self._hosts_vllm:
            rendezvous.join_pool(store, self._pool_name, rank, self._pool.gpus, self._device, self._timeout)
        publishes = config.algorithm.samples and not config.inference
        if publishes and (samplers := config.pool("rollout")).name != "train":
            if "rollout" in roles:
                link("weights", 1 + rank, 1 + samplers.gpus)
            elif "train" in roles and rank == 0:
                link("weights", 0, 1 + samplers.gpus)
        if config.algorithm.needs_teacher_states and self._layout:
            first = first_train_rank(config)
            if (size := first + config.pool("train").gpus) > 1:
                link("teacher", rank if "teacher" in roles else first + rank, size)

    def form_groups(self, models: Models) -> None:
        """Form Megatron's groups, and let NCCL take its memory before the models and vLLM see what is free."""
        from suite.engine import decoder, warm_up

        assert self._layout
        layout = self._layout
        if models and "train" not in self._pool.roles:  # dense teachers form no expert groups, whatever the student has
            layout = layout.for_another(any(models[name].experts for name in self._config.algorithm.teachers))
        decoder.initialize(layout, self._timeout)
        warm_up.use_once(communicators(self._config, models, self._pool), self._device)

    def _measure(self, command: messages.Measure) -> messages.Measured:
        """For `hetsuite doctor`, which loads no model."""
        if self._layout:
            self.form_groups(command.models)
        return bandwidth.measure(command.size, self._device, self._links, self._memory_before_groups)

    def _load(self, command: Load) -> None:
        config, roles = self._config, self._pool.roles
        paging = config.paging.resolve(colocated=len(roles) > 1, gpu=self._device.gpu_branches)
        shared = config, command, self._device, self.pager, paging
        if self._layout:
            from suite.engine.roles import TeacherRole, TrainRole

            self.form_groups({name: run_architecture(config, folder) for name, folder in command.models.items()})
            self.teacher = TeacherRole(*shared) if "teacher" in roles else None
            self.train = TrainRole(*shared) if "train" in roles else None
        if config.algorithm.needs_teacher_states and self._layout:
            self._teacher_transfer = TeacherTransfer(
                config, command, self._device, self._links.get("teacher"), self.train, self.teacher
            )
            if self.teacher and config.algorithm.teacher_samples:
                self._samplers["teacher"] = TeacherSampler(*shared)
        if self.train and shares_weights(config):
            self.rollout = SharingRole(config, command, self._device, self.pager, self.train.policy)
        elif "rollout" in roles:
            self.rollout = (VllmRole if self._hosts_vllm else BuiltInRole)(*shared)
        if self.rollout:
            self._samplers["policy"] = self.rollout

    def _forward(self, command: Forward[Any]) -> Forwarded:
        role = self.teacher if command.model in ("teacher", "reward") else self.train
        assert role
        if isinstance(self.rollout, SharingRole) and command.model == "policy" and command.step is not None:
            self.rollout.version = None  # its weights change with the trainer's
        result = role.forward(command)
        self._device.synchronize()  # an earlier pipeline stage may still be sending
        return result

    def _publish(self, command: Publish) -> None:
        rollout, everything, size = self.rollout, command.everything, self._config.runtime.weight_bucket_bytes
        if rollout and rollout.sampler.busy:
            raise RuntimeError("asked to replace the weights of a sampler that has unfinished requests")
        if self._config.inference:
            return rollout.read_files(command.version) if rollout else None
        receiver = None if isinstance(rollout, SharingRole) else rollout
        source = self.train.policy.weights(everything) if self.train else []
        self.pager.need(*source, overwrite=receiver.weights(everything) if receiver else [])
        if self.train:
            self.train.policy.trainer.settle()
            if receiver or not rollout:
                self._hand_over(self.train.policy.model, everything)
        elif isinstance(rollout, BuiltInRole) and both_whole(self._config):
            dtype = self._device.dtype(self._config.model.torch_dtype)
            publish.mirror(rollout.pieces, rollout.shapes(everything), dtype, size, self._links["weights"])
        elif rollout:
            rollout.take(publish.receive(rollout.empty_stream(everything, size), self._links["weights"]), everything)
        if rollout:
            rollout.version = command.version

    def _hand_over(self, policy: "Model", everything: bool) -> None:
        size, link, rollout = self._config.runtime.weight_bucket_bytes, self._links.get("weights"), self.rollout
        shapes = policy.shapes if everything else policy.trained_shapes
        if self._rank == 0:
            count("published_bytes", stream_bytes(shapes, policy.dtype, policy.architecture.own_dtypes))
        if isinstance(rollout, BuiltInRole):
            policy.copy_into(rollout.pieces, shapes, size)
        elif rollout:
            rollout.take(itertools.chain.from_iterable(policy.stream(shapes, size, everywhere=True)), everything)
        elif not both_whole(self._config):
            publish.send(policy.stream(shapes, size, everywhere=False), link)
        elif link:
            publish.mirror(policy.pieces, shapes, policy.dtype, size, link)


def _import_engine(on_gpu: bool) -> None:
    if not on_gpu:
        from suite.engine import cpu_shim

        cpu_shim.install()
    import suite.engine.roles  # noqa: F401 - seconds of imports, spent while the controller reads the data
