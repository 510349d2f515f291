"""One model, spread over a pool: its weights in and out. Frozen models are this alone; training adds a Trainer."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor
from torch.nn import Parameter

from suite.batch.microbatch import Microbatch
from suite.common.errors import ConfigError
from suite.config.sections import Layout
from suite.device.device import Device
from suite.engine import stage_shapes
from suite.engine.decoder import build_chunks
from suite.engine.initial import initial_weight
from suite.engine.lora import attach
from suite.engine.mapping import chunk_pieces
from suite.hosted.model_files import open_weights
from suite.models.architecture import SCORE_HEAD, Architecture, Head, Shapes
from suite.weights.adapter_file import AdapterFile
from suite.weights.adapters import Adapters
from suite.weights.files import WeightFiles
from suite.weights.pieces import Pieces
from suite.weights.stream import Bucket, buckets

log = logging.getLogger(__name__)


class Model:
    def __init__(
        self,
        architecture: Architecture,
        head: Head,
        layout: Layout,
        dtype: torch.dtype,
        device: Device,
        vocab: int,
        adapters: Adapters | None = None,
        frozen: bool = False,
    ) -> None:
        self.architecture = architecture
        self.head = head
        self.layout = layout
        self.dtype = dtype
        self.device = device
        self.adapters = adapters
        self.chunks = build_chunks(architecture, head, layout, dtype, device, vocab)
        self.config = self.chunks[0].config
        self.frequencies = torch.tensor(architecture.rope_frequencies, device=device.handle)
        self.loras = (
            [lora for chunk in self.chunks for lora in attach(chunk, architecture, adapters)] if adapters else []
        )

        self.base_shapes = architecture.shapes(head)
        self.trained_shapes = adapters.shapes(head, architecture.hidden) if adapters else self.base_shapes
        self.shapes = self.base_shapes | self.trained_shapes
        self.pieces = Pieces(
            piece for chunk in self.chunks for piece in chunk_pieces(chunk, architecture, head, self.shapes)
        )
        for parameter in self.parameters():
            parameter.detach().zero_()  # for the rows that pad the vocabulary
        trained = self.trained_shapes.keys() - (() if adapters else architecture.frozen_weights)
        for piece in self.pieces:
            piece.tensor.requires_grad_(not frozen and piece.name in trained and isinstance(piece.tensor, Parameter))

    def parameters(self) -> list[Tensor]:
        return [parameter for chunk in self.chunks for parameter in chunk.parameters()]

    def expect_images(self, batches: Sequence[Microbatch]) -> None:
        if self.architecture.tower:
            self.chunks[0].decoder.expect_images(batches)
        elif any(batch.images for batch in batches):
            raise ConfigError(f"{self.source} is shown an image, but {self.architecture.why_no_images}.")

    def expect_shapes(self, batches: Sequence[Microbatch]) -> None:
        """Tell a pipeline's stage what it will receive in a pass. Hosted layers may have states of another width."""
        layout = self.layout
        if layout.pp > 1 and layout.vpp == 1 and not self.chunks[0].hosted:
            ranks = layout.cp * (layout.tp if self.config.sequence_parallel else 1)
            shapes = [(len(batch.tokens) // ranks, 1, self.architecture.hidden) for batch in batches]
            stage_shapes.expect(self.config, shapes)

    def load(self, source: Path, seed: int = 0, zeroed: tuple[str, ...] = (), resume: Path | None = None) -> None:
        """Read this rank's slices. Weights that the files need not hold start from `seed`, or are `zeroed`."""
        self.source = source
        folder = resume if resume and not self.adapters else source
        files = open_weights(folder, self.architecture)
        stored = {name: shape for name, shape in self.base_shapes.items() if name != SCORE_HEAD or name in files}
        if unused := files.check(stored):
            log.warning("%s holds weights that the model does not use: %s", folder, ", ".join(unused))
        if self.architecture.tied and self.head == "lm":
            files.check_tied()
        files.load(piece for piece in self.pieces if piece.name in stored)
        for name in {piece.name for piece in self.pieces} - stored.keys() - set(zeroed):
            self.pieces.write(name, 0, initial_weight(name, self.shapes[name], seed))
        if resume and self.adapters:
            adapter = AdapterFile(resume, self.adapters, self.head, self.architecture.hidden)
            for name in {piece.name for piece in self.pieces} & adapter.shapes.keys():
                self.pieces.write(name, 0, adapter.matrix(name))

    @functools.cached_property
    def source_files(self) -> WeightFiles:
        """A saved model is laid out like the one that the run started from, and takes over its untrained weights."""
        return open_weights(self.source, self.architecture)

    def stream(self, shapes: Shapes, bucket_bytes: int, everywhere: bool, target: int = 0) -> Iterator[Bucket]:
        """Whole weights, on the rank `target` or on every rank. All ranks must run it to its end.

        Each element has one owner and the others add zeros, so one bytewise sum gathers any layout exactly.
        """
        if self.architecture.experts and not self.is_whole:  # no smaller group holds exactly one copy
            group, pieces = dist.group.WORLD, [piece for piece in self.pieces if not piece.replica]
        else:
            group, pieces = mpu.get_model_parallel_group(), list(self.pieces)
        if not everywhere and target not in dist.get_process_group_ranks(group):
            return
        owned = Pieces(piece for piece in pieces if not piece.duplicate and piece.name in shapes)
        for bucket in buckets(shapes, bucket_bytes, self.dtype, self.device.handle, self.architecture.own_dtypes):
            if not self.is_whole:
                bucket.data.zero_()
            for rows in bucket:
                owned.read(*rows)
            if not self.is_whole and everywhere:
                dist.all_reduce(bucket.data.view(torch.uint8), group=group)
            elif not self.is_whole:
                dist.reduce(bucket.data.view(torch.uint8), dst=target, group=group)
            yield bucket

    def copy_into(self, sampler: Pieces, shapes: Shapes, bucket_bytes: int) -> None:
        """Hand weights to a sampler in this process."""
        if self.is_whole:
            stream = ((piece.name, 0, piece.data) for piece in self.pieces if piece.name in shapes)
        else:
            stream = (rows for bucket in self.stream(shapes, bucket_bytes, everywhere=True) for rows in bucket)
        for rows in stream:
            sampler.write(*rows)

    @property
    def is_whole(self) -> bool:
        return self.layout.tp == self.layout.pp == self.layout.ep == 1
