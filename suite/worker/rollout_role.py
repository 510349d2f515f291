"""A worker's replica of a sampler, and what it keeps while it sleeps."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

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
from suite.rpc.messages import Generate, Generated, Load
from suite.weights.adapters import choose_adapters
from suite.weights.pieces import matrix_shape
from suite.weights.stream import Bucket, Rows, buckets, whole_weights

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
        self.version: int | None = None  # of the weights; there are none before the first publish

    def weights(self, everything: bool = True) -> list[PagedPart]:
        raise NotImplementedError

    def take(self, stream: Iterable[Rows], everything: bool) -> None:
        """Replace the weights that training changes, or all of them."""
        raise NotImplementedError

    def read_files(self, version: int) -> None:
        """Take the model's own weights, where no trainer publishes any."""
        files = open_weights(self._folder, self._model)
        files.check(self._shapes)

        def stream() -> Iterator[Rows]:
            for name, shape in self._shapes.items():
                heartbeat.beat()
                yield name, 0, files.read(name).reshape(matrix_shape(shape)).to(self._device.handle)

        self._pager.need(overwrite=self.weights())
        self.take(stream(), everything=True)
        self.version = version

    def shapes(self, everything: bool) -> Shapes:
        return self._shapes if everything else self._trained_shapes

    def empty_stream(self, everything: bool, bucket_bytes: int) -> Iterator[Bucket]:
        return buckets(self.shapes(everything), bucket_bytes, self._dtype, self._device.handle, self._model.own_dtypes)

    def generate(self, command: Generate) -> Generated:
        if command.version == self.version and all(part.resident or part.saved for part in self.weights()):
            self._pager.need(*self.weights(), *self._cache)
        elif command.requests or self.sampler.busy:
            raise RuntimeError(f"asked to sample with weights of version {command.version}, which were not published")
        return Generated(self.sampler.generate(command), self.sampler.room)


class BuiltInRole(RolloutRole):
    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        super().__init__(config, load, device, pager)
        assert config.sampling
        check_kernels(device, self._dtype, self._model)
        network = build_network(self._model, self._adapters, self._dtype, device, load.vocab)
        self.sampler, self.pieces = Sampler(network, config.sampling, load.stop_tokens, config.run.seed), network.pieces
        self._trained, self._frozen = (
            pager.add(
                name,
                [piece.tensor for piece in network.pieces if (piece.name in self._trained_shapes) == trained],
                paged=bool(paging.sleep_level),
                kept=paging.sleep_level == 1,
                constant=True,  # until the next publish
            )
            for name, trained in (("sampler weights", True), ("sampler frozen weights", False))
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
        self._answers = dist.get_rank() % config.replica_size == 0  # for its whole replica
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

    def generate(self, command: Generate) -> Generated:
        reply = super().generate(command)
        return reply if self._answers else Generated([], reply.room)


class TeacherSampler:
    """The whole teacher on this device, read from its files, for training on its samples."""

    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        assert config.sampling
        folder, self._pager = Path(load.models["teacher"]), pager
        model = run_architecture(config, folder)
        network = build_network(model, None, device.dtype(config.model.torch_dtype), device, load.vocab)
        open_weights(folder, model).load(network.pieces)
        settings = config.sampling.model_copy(update={"moe_routing_replay": False})
        self._sampler = Sampler(network, settings, load.stop_tokens, config.run.seed)
        tensors = [piece.tensor for piece in network.pieces]
        self._weights = pager.add("teacher sampler", tensors, paged=bool(paging.offload_teacher_model), constant=True)
        pager.need()

    def generate(self, command: Generate) -> Generated:
        self._pager.need(self._weights)
        return Generated(self._sampler.generate(command), self._sampler.room)
