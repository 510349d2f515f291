"""What one worker holds: a device, a pager, and its share of every role of its pool."""

import collections
import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from suite.common.phases import count
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.links import links
from suite.config.sections import PagingSettings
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
from suite.worker.decoding import Decoding
from suite.worker.inbox import Inbox
from suite.worker.relay import Relay
from suite.worker.rollout_role import BuiltInRole, RolloutRole, SharingRole, VllmRole
from suite.worker.snapshots import Download, SnapshotServer
from suite.worker.store_client import StoreClient
from suite.worker.teacher_transfer import TeacherTransfer

if TYPE_CHECKING:
    from suite.engine.model import Model
    from suite.engine.roles import TeacherRole, TrainRole

log = logging.getLogger(__name__)


class RoleHost:
    def __init__(
        self, pool: str, rank: int, address: str, monitor: WorkerMonitor, inbox: Inbox, send: Callable[[Message], None]
    ) -> None:
        self._pool_name, self._rank = pool, rank
        self._address = address
        self._monitor = monitor
        self._inbox, self._send = inbox, send
        self._links: dict[str, rendezvous.Link] = {}
        self._teacher_transfer: TeacherTransfer | None = None
        self._samplers: dict[str, Decoding] = {}  # by model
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
            case messages.Serve():
                return self._serve(command)
            case messages.Generate() if command.model in self._samplers:
                self._samplers[command.model].generate(command)
                return messages.Done()  # it has read all its results from the device
            case Forward():
                return self._forward(command)
            case Publish():
                self._publish(command)
            case messages.Snapshot():
                self._snapshot(command)
            case messages.TakeWeights():
                self._take_weights(command)
            case messages.SendHead() if self._teacher_transfer:
                self._teacher_transfer.send_head(command.teacher, self.pager)
            case messages.Deliver() if self._teacher_transfer:
                self._teacher_transfer.deliver(command)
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

    def prefetch(self, command: messages.Prefetch) -> None:
        """In a thread of its own, while the sampler decodes."""
        try:
            self._device.make_current()
            self._snapshots.prefetch(command.version, command.sources)
        finally:
            self._send(messages.Prefetched(command.version))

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
        self._hosts_vllm = any(each.uses_vllm for each in config.samplers_in(self._pool).values())
        if self._hosts_vllm:
            import_vllm(self._address)
        if self._layout:
            _import_engine(on_gpu=gpus > 0)
        why_no_gpus = None if gpus or runtime.device == "cpu" else driver.why_no_gpus()
        return Probed(gpus, device.versions(gpus > 0), why_no_gpus)

    def _join(self, command: Join) -> None:
        config, pool, rank = self._config, self._pool, self._rank
        self._device = device.Device.select(command.gpu)
        self._monitor.start(config, self._device)
        self._memory_before_groups = rendezvous.memory_outside_torch(self._device)
        self.pager = Pager(self._device, int(config.paging.offload_bucket_mb * 2**20))
        store = self._store = StoreClient(command.store, self._timeout)

        if self._layout or self._hosts_vllm:
            size = config.replica_size_in(pool) if config.has_failover(pool) else pool.gpus
            rendezvous.join_pool(store, pool.name, rank % size, size, self._device, self._timeout)
        for name, members in links(config).items():
            if (pool.name, rank) in members:
                place, staged = members.index((pool.name, rank)), config.runtime.transport == "gloo"
                self._links[name] = rendezvous.Link(
                    store, name, place, len(members), self._device, staged, self._timeout
                )

    def form_groups(self, models: Models) -> None:
        """Form Megatron's groups, and let NCCL take its memory before the models and vLLM see what is free."""
        from suite.engine import decoder, warm_up

        assert self._layout
        layout = self._layout
        if models and "train" not in self._pool.roles:  # dense teachers form no expert groups, whatever the student has
            layout = layout.for_another(any(models[name].experts for name in self._config.teachers_in(self._pool)))
        decoder.initialize(layout, self._timeout)
        warm_up.use_once(communicators(self._config, models, self._pool), self._device)

    def _measure(self, command: messages.Measure) -> messages.Measured:
        """For `hetsuite doctor`, which loads no model."""
        if self._layout:
            self.form_groups(command.models)
        return bandwidth.measure(command.size, self._device, self._links, self._memory_before_groups)

    def _load(self, command: Load) -> None:
        config = self._config = self._config.with_dtype(command.dtype)
        pool = self._pool
        paging = config.paging.resolve(colocated=len(pool.roles) > 1, gpu=self._device.gpu_branches)
        shared = config, command, self._device, self.pager, paging
        if self._layout:
            from suite.engine.roles import TeacherRole, TrainRole

            self.form_groups({name: run_architecture(config, folder) for name, folder in command.models.items()})
            self.teacher = TeacherRole(*shared, pool) if config.teachers_in(pool) else None
            self.train = TrainRole(*shared) if "train" in pool.roles else None
        if config.algorithm.needs_teacher_states and self._layout:
            link, place = self._links.get("teacher"), (pool.name, self._rank)
            self._teacher_transfer = TeacherTransfer(
                config, command, self._device, link, place, self.train, self.teacher
            )
        for model, own in config.samplers_in(pool).items():
            role = self._sampler(model, own, command, paging)
            self._samplers[model] = Decoding(model, role, self._inbox, self._send)
            if own.inference:
                role.read_files()
        if "policy" in self._samplers:
            self.rollout = self._samplers["policy"].role

    def _sampler(self, model: str, config: Config, load: Load, paging: PagingSettings) -> RolloutRole:
        """`config` has that model as its policy."""
        if model == "policy" and self.train and shares_weights(config):
            return SharingRole(config, load, self._device, self.pager, self.train.policy)
        if model != "policy":
            load = replace(load, models={"policy": load.models[model]})
            paging = paging.model_copy(update={"sleep_level": int(bool(paging.offload_teacher_model))})
        if model == "judge":
            vocab = run_architecture(config, load.models["policy"]).vocab
            load = replace(load, vocab=vocab, stop_tokens=load.judge_stop_tokens, images=True)
        if config.uses_vllm:
            return VllmRole(config, load, self._device, self.pager, paging)
        name = "sampler" if model == "policy" else f"{model} sampler"
        return BuiltInRole(config, load, self._device, self.pager, paging, name)

    def _serve(self, command: messages.Serve) -> messages.Serving:
        address = command.address if self._address.startswith("127.") else self._address
        self._snapshots = SnapshotServer(address, self._device, self._config.runtime.stall_timeout / 2)
        return messages.Serving(self._snapshots.access, self._device.identity()[0])

    @functools.cached_property
    def _relay(self) -> Relay:
        assert self._layout
        return Relay(self._store, self._pool_name, self._layout, self._pool.gpus, self._rank, self._timeout)

    def _forward(self, command: Forward[Any]) -> Forwarded:
        role = self.teacher if command.model in self._config.algorithm.teachers else self.train
        assert role
        if command.relayed:
            self._relay.share(command)
        for each in self._samplers.values():
            each.role.sampler.forget()
        if isinstance(self.rollout, SharingRole) and command.model == "policy" and command.step is not None:
            self.rollout.version = None  # its weights change with the trainer's
        result = role.forward(command)
        self._device.synchronize()  # an earlier pipeline stage may still be sending
        return result

    def _snapshot(self, command: messages.Snapshot) -> None:
        assert self.train
        policy = self.train.policy
        self.pager.need(*policy.weights(everything=False))
        policy.trainer.settle()
        shapes = policy.model.trained_shapes
        stream = policy.model.stream(shapes, self._config.runtime.weight_bucket_bytes, everywhere=False)
        if self._rank:
            collections.deque(stream, maxlen=0)
        else:
            self._snapshots.take(command.version, stream)
            count("published_bytes", stream_bytes(shapes, policy.model.dtype, policy.model.architecture.own_dtypes))

    def _take_weights(self, command: messages.TakeWeights) -> None:
        assert self.rollout
        runtime = self._config.runtime
        if self.rollout.version is not None and self.rollout.version >= command.version:
            return  # an earlier command found a later snapshot
        self._samplers["policy"].pause()
        with contextlib.closing(Download(command.version, command.sources, runtime.stall_timeout / 2)) as source:
            self.rollout.download(source, runtime.weight_bucket_bytes)

    def _publish(self, command: Publish) -> None:
        rollout, everything, size = self.rollout, command.everything, self._config.runtime.weight_bucket_bytes
        if rollout:
            self._samplers["policy"].pause()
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
