"""Saving a model's weights. Each file is gathered on the rank that it is dealt to, where a thread writes it."""

import collections
import functools
import itertools
import math
import socket
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from suite.engine.model import Model
from suite.models.architecture import Shapes
from suite.models.hub import INDEX
from suite.weights.adapter_file import as_peft
from suite.weights.background import Writes
from suite.weights.dealing import Bundle, deal
from suite.weights.files import ADAPTER_FILE, Weights, shard_name, write_adapter, write_file, write_index
from suite.weights.stream import Rows, stream_bytes, whole_weights


def ranks_on_this_node() -> int:
    """They share its free memory. All ranks must call it."""
    nodes = [""] * dist.get_world_size()
    dist.all_gather_object(nodes, socket.gethostname())
    return nodes.count(socket.gethostname())


def save_weights(model: Model, folder: Path, bucket_bytes: int, writes: Writes) -> None:
    """All ranks must call it. It returns once this rank's share is on the host."""
    if model.adapters:
        _save_adapter(model, folder, bucket_bytes, writes)
    else:
        _save_shards(model, folder, bucket_bytes, writes)


def _save_adapter(model: Model, folder: Path, bucket_bytes: int, writes: Writes) -> None:
    """PEFT reads only a single file."""
    assert model.adapters
    weights = _gather(model, model.trained_shapes, bucket_bytes, 0, writes)
    if dist.get_rank() == 0:
        writes.start(functools.partial(write_adapter, folder, as_peft(weights, model.adapters, model.head)))
        writes.add_checksums(folder, ADAPTER_FILE)


def _save_shards(model: Model, folder: Path, bucket_bytes: int, writes: Writes) -> None:
    source = model.source_files  # opened here, as transformers builds no model beside a step
    rank, shapes = dist.get_rank(), model.trained_shapes
    shards = deal(list(_bundles(model)), dist.get_world_size())
    holds_all = writes.can_hold(sum(shard.size for shard in shards if shard.rank == rank))
    sizes: dict[str, dict[str, int]] = {}  # the bytes of each tensor, by file

    def write(file: str, weights: Weights) -> None:
        tensors = dict(weights)
        write_file(folder / file, tensors)
        sizes[file] = {name: tensor.nbytes for name, tensor in tensors.items()}

    for number, shard in enumerate(shards):
        if shard.rank == rank and not holds_all:
            writes.make_room()
        trained = {name: shapes[name] for name in shard.names if name in shapes}
        weights = _gather(model, trained, bucket_bytes, shard.rank, writes)
        if shard.rank == rank:
            untrained = source.untrained(model.dtype, [name for name in shard.names if name not in shapes])
            file = shard_name(number, len(shards))
            writes.start(functools.partial(write, file, itertools.chain(source.as_published(weights), untrained)))
            writes.add_checksums(folder, file)
    if len(shards) > 1:
        writes.afterwards.append(functools.partial(_write_index, folder, sizes, writes))


def _bundles(model: Model) -> Iterator[Bundle]:
    """The model's weights, and then those that a saved model takes over from the files that it started from."""
    source, shapes = model.source_files, model.trained_shapes
    for names in source.stored_together(shapes):
        size = stream_bytes({name: shapes[name] for name in names}, model.dtype, model.architecture.own_dtypes)
        yield Bundle(names, size)
    for key, shape in source.untrained_shapes().items():
        yield Bundle([key], math.prod(shape) * model.dtype.itemsize)


def _gather(model: Model, shapes: Shapes, bucket_bytes: int, writer: int, writes: Writes) -> Weights:
    """On `writer`, these weights as they are now. They are joined from their rows only when they are read."""
    staged: collections.deque[Rows] = collections.deque()
    for bucket in model.stream(shapes, bucket_bytes, everywhere=False, target=writer):
        if dist.get_rank() != writer:
            continue
        for name, first_row, rows in bucket:
            staged.extend((name, first_row + offset, copy) for offset, copy in writes.staging.copy(rows))
    if staged:
        writes.staging.wait()
    return whole_weights((staged.popleft() for _ in range(len(staged))), shapes)


def _write_index(folder: Path, own_sizes: dict[str, dict[str, int]], writes: Writes) -> None:
    """Only a file's writer knows the names that its tensors got."""
    by_rank: list[dict[str, dict[str, int]]] = [{}] * dist.get_world_size()
    dist.all_gather_object(by_rank, own_sizes)
    if dist.get_rank() == 0:
        write_index(folder, {file: sizes for own in by_rank for file, sizes in own.items()})
        writes.add_checksums(folder, INDEX)
