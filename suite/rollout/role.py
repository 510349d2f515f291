"""A worker's replica of a sampler, and what it keeps while it sleeps."""

from collections.abc import Iterator
from pathlib import Path

from suite.config.config import Config
from suite.config.sections import PagingSettings
from suite.models.adapters import choose_adapters
from suite.models.families import read_architecture
from suite.models.hub import weight_files
from suite.rollout.network import Network
from suite.rollout.sampler import Sampler
from suite.runtime.device import Device
from suite.runtime.kernels import check_kernels
from suite.runtime.messages import Generate, Generated, Load
from suite.runtime.pager import Pager, Part
from suite.weights.files import WeightFiles
from suite.weights.stream import Bucket, buckets


class RolloutRole:
    """Sleep level 1 frees the KV cache and moves the weights to the host; level 2 drops them too."""

    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        assert config.sampling
        self._device, self._pager, self._sleeps = device, pager, bool(paging.sleep_level)
        self.version: int | None = None  # of the weights; there are none before the first publish
        model, dtype = read_architecture(Path(load.models["policy"])), device.dtype(config.model.torch_dtype)
        check_kernels(device, dtype, model)
        self.network = network = Network(model, choose_adapters(config.lora, model), dtype, device, load.vocab)
        self.sampler = Sampler(network, config.sampling, load.stop_tokens, config.run.seed)
        self._trained, self._frozen = (
            pager.add(
                name,
                [piece.tensor for piece in network.pieces if (piece.name in network.trained_shapes) == trained],
                paged=self._sleeps,
                kept=paging.sleep_level == 1,
                constant=True,  # until the next publish
            )
            for name, trained in (("sampler weights", True), ("sampler frozen weights", False))
        )

    def weights(self, everything: bool = True) -> list[Part]:
        return [self._trained, self._frozen] if everything else [self._trained]

    def empty_stream(self, everything: bool, bucket_bytes: int) -> Iterator[Bucket]:
        network = self.network
        return buckets(
            network.shapes if everything else network.trained_shapes, bucket_bytes, network.dtype, self._device.handle
        )

    def generate(self, command: Generate) -> Generated:
        if command.version == self.version and all(part.resident or part.saved for part in self.weights()):
            self._pager.need(*self.weights())
        elif command.requests or self.sampler.busy:
            raise RuntimeError(f"asked to sample with weights of version {command.version}, which were not published")
        return Generated(self.sampler.generate(command), self.sampler.room)


class TeacherSampler:
    """The whole teacher on this device, read from its files, for training on its samples."""

    def __init__(self, config: Config, load: Load, device: Device, pager: Pager, paging: PagingSettings) -> None:
        assert config.sampling
        folder, self._pager = Path(load.models["teacher"]), pager
        network = Network(read_architecture(folder), None, device.dtype(config.model.torch_dtype), device, load.vocab)
        WeightFiles(weight_files(folder)).load(network.pieces)
        settings = config.sampling.model_copy(update={"moe_routing_replay": False})
        self._sampler = Sampler(network, settings, load.stop_tokens, config.run.seed)
        tensors = [piece.tensor for piece in network.pieces]
        self._weights = pager.add("teacher sampler", tensors, paged=bool(paging.offload_teacher_model), constant=True)
        pager.need()

    def generate(self, command: Generate) -> Generated:
        self._pager.need(self._weights)
        return Generated(self._sampler.generate(command), self._sampler.room)
