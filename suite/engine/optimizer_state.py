"""The optimizer's state in a Megatron distributed checkpoint, keyed by Hugging Face names.

Each rank writes and reads the rectangles that its own shards cover. Nothing is gathered, and neither the layout
nor the padding of the vocabulary is stored, so any layout can resume from any other.
"""

import functools
import multiprocessing.dummy
import pickle
import queue
from collections import defaultdict
from collections.abc import Iterable, Iterator
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint.api import CheckpointException

from suite.common.errors import ConfigError
from suite.engine.trainer import Trainer
from suite.weights.background import Writes
from suite.weights.pieces import Piece, matrix_shape
from suite.weights.staging import Staging, with_own_storage


class _Rectangle(NamedTuple):
    """Of one kind of state of one weight."""

    key: str
    data: torch.Tensor
    offset: tuple[int, int]
    whole: tuple[int, int]  # the weight's shape
    duplicate: bool  # another rank holds it too, and saves it


def save(trainer: Trainer, folder: Path, writes: Writes) -> None:
    # Threads in place of Megatron's processes, which would outlive a killed worker; 0.16 forks them mid-step.
    filesystem_async._results_queue = queue.Queue()
    filesystem_async.mp = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    updates = _update_count(trainer).cpu()
    rectangles = [each for each in _held(trainer) if not each.duplicate]
    on_host = all(each.data.is_cpu for each in rectangles)
    # What is on a GPU must pass through the host in any case. What is on the host needs a copy only to overlap.
    copied = not on_host or writes.can_hold(sum(each.data.nbytes for each in rectangles))
    if copied:
        rectangles = [part for each in rectangles for part in _staged(each, writes.staging)]
        writes.staging.wait()
    else:
        rectangles = [each._replace(data=with_own_storage(each.data)) for each in rectangles]
    state = _state(rectangles, updates)
    options = {"async_strategy": "mcore"} if "async_strategy" in signature(dist_checkpointing.save).parameters else {}
    request = dist_checkpointing.save(state, folder, async_sharded_save=True, **options)
    if request.async_fn:
        rank, _, results = request.async_fn_args
        writes.start(functools.partial(request.async_fn, rank, request.preload_fn(), results))
    writes.afterwards += request.finalize_fns
    if not copied:
        writes.make_room()
    writes.add_checksums(folder, f"__{dist.get_rank()}_*.distcp")


def load(trainer: Trainer, folder: Path) -> None:
    state = _state(_held(trainer), _update_count(trainer))
    targets = {key: sharded.data for key, sharded in state.items()}
    try:
        loaded = dist_checkpointing.load(state, folder)
    except (CheckpointException, CheckpointingException, EOFError, pickle.UnpicklingError, FileNotFoundError) as error:
        reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise ConfigError(f"cannot read {folder} ({reason}). Move that checkpoint away to go on without it.") from None
    for key, target in targets.items():
        target.copy_(loaded[key])
    for shard in trainer.shards:
        shard.state["step"].copy_(targets["updates"][0])


def _update_count(trainer: Trainer) -> torch.Tensor:
    count = torch.zeros(1, device=trainer.model.device.handle)
    if trainer.shards:
        count += trainer.shards[0].state["step"]  # a host scalar with `optimizer_cpu_offload`
    dist.all_reduce(count, dist.ReduceOp.MAX)
    return count


def _held(trainer: Trainer) -> Iterator[_Rectangle]:
    pieces = defaultdict(list)
    for piece in trainer.model.pieces:
        pieces[piece.tensor].append(piece)
    for shard in trainer.shards:
        tensors = {name: shard.state[name] for name in ("exp_avg", "exp_avg_sq")}
        if shard.has_copy:
            tensors["main"] = shard.main
        for piece in pieces[shard.parameter]:
            whole = matrix_shape(trainer.model.shapes[piece.name])
            for start, offset, size in _rectangles(piece, shard.span):
                for kind, tensor in tensors.items():
                    data = tensor.detach()[start : start + size[0] * size[1]].view(size)
                    yield _Rectangle(f"{kind}.{piece.name}", data, offset, whole, piece.duplicate)


def _staged(rectangle: _Rectangle, staging: Staging) -> Iterator[_Rectangle]:
    row, column = rectangle.offset
    for first, rows in staging.copy(rectangle.data):
        yield rectangle._replace(data=rows, offset=(row + first, column))


def _state(rectangles: Iterable[_Rectangle], updates: torch.Tensor) -> dict[str, ShardedTensor]:
    state = {"updates": ShardedTensor.from_rank_offsets("updates", updates, replica_id=dist.get_rank())}
    for key, data, offset, whole, duplicate in rectangles:
        state[f"{key}@{offset}#{duplicate}"] = ShardedTensor(
            key=key,
            data=data,
            dtype=data.dtype,
            local_shape=tuple(data.shape),
            global_shape=whole,
            global_offset=offset,
            axis_fragmentations=None,
            replica_id=int(duplicate),
        )
    return state


def _rectangles(piece: Piece, span: range) -> Iterator[tuple[int, tuple[int, int], tuple[int, int]]]:
    """What `span` covers of a piece: the end of a row, whole rows, and the start of a row.

    Each comes as its start within the span, and its offset and size within the weight.
    """
    place, stop = max(span.start, piece.start), min(span.stop, piece.start + piece.size)
    width = len(piece.columns)
    while place < stop:
        row, column = divmod(place - piece.start, width)
        whole_rows = 0 if column else (stop - place) // width
        size = (whole_rows, width) if whole_rows else (1, min(width - column, stop - place))
        yield place - span.start, (piece.rows.start + row, piece.columns.start + column), size
        place += size[0] * size[1]
