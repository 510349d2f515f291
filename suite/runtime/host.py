"""What one worker holds: a device, a pager, and its share of every role of its pool."""

import logging
import os
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from suite.config.config import Config
from suite.rollout.role import RolloutRole
from suite.runtime import device, publish, rendezvous
from suite.runtime.messages import Done, Forward, Generate, Join, Load, Message, Probe, Probed, Publish, Save
from suite.runtime.pager import Pager

if TYPE_CHECKING:
    from suite.engine.role import TrainRole

log = logging.getLogger(__name__)


class Host:
    def __init__(self, pool: str, rank: int, address: str) -> None:
        self._pool_name, self._rank, self._address = pool, rank, address
        self._store: dist.Store | None = None
        self._link: rendezvous.Link | None = None
        self.train: TrainRole | None = None
        self.rollout: RolloutRole | None = None

    def handle(self, command: Message) -> Message:
        log.info("%s", type(command).__name__.lower())
        match command:
            case Probe():
                return self._probe(command)
            case Join():
                self._join(command)
            case Load():
                self._load(command)
            case Publish():
                self._publish(command)
            case Generate() if self.rollout:
                return self.rollout.generate(command)
            case Forward() if self.train:
                return self.train.forward(command)
            case Save() if self.train:
                self.train.save(command)
            case _:
                raise TypeError(f"the {self._pool_name} pool cannot {type(command).__name__}")
        return Done()

    def _probe(self, command: Probe) -> Probed:
        self._config = config = Config.model_validate_json(command.config)
        self._pool = config.pool(self._pool_name)
        # The controller's deadlines come first and say more; this one is a backstop.
        runtime = config.runtime
        self._timeout = timedelta(
            seconds=60 + max(runtime.startup_timeout, runtime.stall_timeout, runtime.save_timeout)
        )
        if "train" in self._pool.roles and config.layout.tp > 1:
            # Megatron overlaps a tensor-parallel collective with a product only if both launch in order.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        gpus = 0 if runtime.device == "cpu" else device.visible_gpus()
        if "train" in self._pool.roles:
            _import_engine(on_gpu=gpus > 0)
        store = None
        if (self._pool_name, self._rank) == ("train", 0):
            self._store = opened = rendezvous.open_store(self._address, self._timeout)
            store = self._address, opened.port
        return Probed(gpus, device.versions(gpus > 0), store)

    def _join(self, command: Join) -> None:
        self._device = device.Device.select(command.gpu)
        self.pager = Pager(self._device, int(self._config.paging.offload_bucket_mb * 2**20))
        store = self._store = self._store or dist.TCPStore(*command.store, is_master=False, timeout=self._timeout)
        if "train" in self._pool.roles:
            rendezvous.join_pool(store, self._pool_name, self._rank, self._pool.gpus, self._device, self._timeout)
        if self._config.algorithm.online and (samplers := self._config.pool("rollout")).name != "train":
            rank = self._rank + 1 if self._pool == samplers else 0
            if rank or not self._rank:
                staged = self._config.runtime.transport == "gloo"
                self._link = rendezvous.Link(
                    store, "weights", rank, samplers.gpus + 1, self._device, staged, self._timeout
                )

    def _load(self, command: Load) -> None:
        paging = self._config.paging.resolve(colocated=len(self._pool.roles) > 1, gpu=self._device.gpu)
        shared = self._config, command, self._device, self.pager, paging
        if "train" in self._pool.roles:
            from suite.engine.role import TrainRole

            self.train = TrainRole(*shared, self._timeout)
        if "rollout" in self._pool.roles:
            self.rollout = RolloutRole(*shared)

    def _publish(self, command: Publish) -> None:
        size = int(self._config.runtime.weight_bucket_mb * 2**20)
        source = self.train.weights(command.everything) if self.train else []
        self.pager.need(*source, overwrite=self.rollout.weights(command.everything) if self.rollout else [])
        if self.train:
            self.train.trainer.settle()
            policy = self.train.policy
            shapes = policy.shapes if command.everything else policy.trained_shapes
            if self.rollout:
                policy.copy_into(self.rollout.network.pieces, shapes, size)
            else:
                publish.send(policy.stream(shapes, size, everywhere=False), self._link)
        elif self.rollout and self._link:
            publish.receive(
                self.rollout.empty_stream(command.everything, size), self._link, self.rollout.network.pieces
            )
        if self.rollout:
            self.rollout.version = command.version
        self._device.synchronize()  # an idle worker must not be left inside a collective


def _import_engine(on_gpu: bool) -> None:
    if not on_gpu:
        from suite.engine import cpu_shim

        cpu_shim.install()
    import suite.engine.role  # noqa: F401 - seconds of imports, spent while the controller reads the data
