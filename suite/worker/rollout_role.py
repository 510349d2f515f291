"""A worker's replica of a sampler, and what it keeps while it sleeps."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from suite.common import heartbeat
from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.sections import PagingSettings
from suite.device.device import Device
from suite.device.pager import PagedPart, Pager
from suite.engine.kernel_check import check_kernels
from suite.hosted.model_files import open_weights
from suite.models.architecture import Shapes
from suite.rollout.sampler import Sampler, build_network
from suite.rollout.vllm_engine import start_engine
from suite.rollout.vllm_images import ImagePrompts
from suite.rollout.vllm_sampler import VllmSampler
from suite.rollout.vllm_sleep import SleepingCache, SleepingWeights
from suite.rpc.messages import Load
from suite.weights.adapters import choose_adapters
from suite.weights.pieces import matrix_shape
from suite.weights.stream import Bucket, Rows, buckets, whole_weights
from suite.worker.snapshots import Download

if TYPE_CHECKING:
    from suite.engine.resident import Learner


class RolloutRole:
    """Sleep level 1 frees the KV cache and moves the weights to the host; level 2 drops them too."""

    sampler: Sampler | VllmSampler

    def __init__(self, config: Config, load: Load, device: Device, pager: Pager) -> None:
        self._device, self._pager, self._dtype = device, pager, device.dtype(config.model.torch_dtype)
        model = self._model = run_architecture(config, load.models["policy"])
        self._adapters = choose_adapters(config.lora, model)
        self._trained_shapes = self._adapters.shapes() if self._adapters else model.shapes()
        self._shapes = model.shapes() | self._trained_shapes
        self._folder = Path(load.models["policy"])
        self._cache: list[PagedPart] = []
        self._is_frozen = config.inference is not None  # no trainer publishes its weights
        self.version: int | None = None  # of the weights; there are none before the first publish
        self.reports = True  # for its whole replica

    def weights(self, everything: bool = True) -> list[PagedPart]:
        raise NotImplementedError

    def take(self, stream: Iterable[Rows], everything: bool) -> None:
        """Replace the weights that training changes, or all of them."""
        raise NotImplementedError

    def read_files(self) -> None:
        """Take the model's own weights, where no trainer publishes any."""
        self._pager.need(overwrite=self.weights())
        self.take(self._stored(self._shapes), everything=True)
        self.version = 0

    def download(self, source: Download, bucket_bytes: int) -> None:
        """Take a snapshot. The weights that training leaves alone come from the model's files, once."""
        everything = self.version is None
        untrained = {name: shape for name, shape in self._shapes.items() if name not in self._trained_shapes}
        stored = self._stored(untrained) if everything and untrained else ()
        self._pager.need(overwrite=self.weights(everything))
        self.take(
            itertools.chain(stored, source.rows(self.empty_stream(False, bucket_bytes), self._device)), everything
        )
        self.version = source.version

    def _stored(self, shapes: Shapes) -> Iterator[Rows]:
        files = open_weights(self._folder, self._model)
        files.check(shapes)
        for name, shape in shapes.items():
            heartbeat.beat()
            yield name, 0, files.read(name).reshape(matrix_shape(shape)).to(self._device.handle)

    def shapes(self, everything: bool) -> Shapes:
        return self._shapes if everything else self._trained_shapes

    def empty_stream(self, everything: bool, bucket_bytes: int) -> Iterator[Bucket]:
        return buckets(self.shapes(everything), bucket_bytes, self._dtype, self._device.handle, self._model.own_dtypes)

    def wake(self, version: int) -> None:
        """Bring in the weights, which must be of this version or a later one, and the cache."""
        if (
            self.version is None
            or self.version < version
            or not all(each.resident or each.saved for each in self.weights())
        ):
            if not self._is_frozen:
                raise RuntimeError(f"asked to sample with weights of version {version}, which were not published")
            self.read_files()
        self._pager.need(*self.weights(), *self._cache)

    def agreed(self, verdict: bool) -> bool:
        """That of the replica's first rank, since commands reach its ranks at different times."""
        return verdict


class BuiltInRole(RolloutRole):
    def __init__(
        self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings, name: str = "sampler"
    ) -> None:
        super().__init__(config, load, device, pager)
        assert config.sampling
        check_kernels(device, self._dtype, self._model)
        network = build_network(self._model, self._adapters, self._dtype, device, load.vocab)
        self.sampler, self.pieces = Sampler(network, config.sampling, load.stop_tokens, config.run.seed), network.pieces
        self._trained, self._frozen = (
            pager.add(
                f"{name} {part}",
                [piece.tensor for piece in network.pieces if (piece.name in self._trained_shapes) == trained],
                paged=bool(paging.sleep_level),
                kept=paging.sleep_level == 1,
                constant=True,  # until the next publish
            )
            for part, trained in (("weights", True), ("frozen weights", False))
        )

    def weights(self, everything: bool = True) -> list[PagedPart]:
        return [self._trained, self._frozen] if everything else [self._trained]

    def take(self, stream: Iterable[Rows], everything: bool) -> None:
        for rows in stream:
            self.pieces.write(*rows)


class SharingRole(RolloutRole):
    """The built-in sampler on the weights of a trainer in this process that holds them whole."""

    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, policy: "Learner") -> None:
        super().__init__(config, load, device, pager)
        assert config.sampling
        pager.need(*policy.weights())  # torch takes no views of what is paged out
        network = build_network(self._model, self._adapters, self._dtype, device, load.vocab, policy.model.pieces)
        self.sampler, self._policy = Sampler(network, config.sampling, load.stop_tokens, config.run.seed), policy

    def weights(self, everything: bool = True) -> list[PagedPart]:
        return self._policy.weights(everything)


class VllmRole(RolloutRole):
    sampler: VllmSampler

    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        super().__init__(config, load, device, pager)
        assert config.sampling
        level = paging.sleep_level or 0
        self.reports = dist.get_rank() % config.replica_size == 0
        self._llm = start_engine(config, load, self._model, self._adapters, device, pager, level)
        engine = self._llm.llm_engine
        images = ImagePrompts(self._model.tower, self._dtype) if self._model.tower and load.images else None
        self.sampler = VllmSampler(engine, config.sampling, load.stop_tokens, config.run.seed, images)
        self._weights = SleepingWeights(engine, level, device)
        self._cache = [SleepingCache(self._weights)]
        pager.parts += [self._weights, *self._cache]

    def weights(self, everything: bool = True) -> list[PagedPart]:
        return [self._weights]

    def take(self, stream: Iterable[Rows], everything: bool) -> None:
        base = everything or not self._adapters
        self.sampler.load(whole_weights(stream, self._shapes), self._model, self._adapters, base)
        self._weights.loaded = True

    def agreed(self, verdict: bool) -> bool:
        from vllm.distributed.parallel_state import get_tp_group

        group = get_tp_group()
        if group.world_size == 1:
            return verdict
        flag = torch.tensor([verdict], dtype=torch.uint8, device="cpu")
        dist.broadcast(flag, group.first_rank, group.cpu_group)
        return bool(flag)
