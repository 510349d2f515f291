"""A probe that records each worker's collectives, as NCCL would be given them. nccl_replay.py checks the record.

A worker writes collectives-POOL-RANK.jsonl. A line is one launch: a list of one operation, or of a batch's sends and
receives. Groups of one rank are left out. A link is recorded as if on NCCL, whatever its `transport`.
"""

import contextlib
import json
import math
import os

import msgspec
import torch
import torch.distributed as dist

from suite.device import rendezvous
from suite.rpc.launcher import TICKET, Ticket
from suite.worker.role_host import RoleHost

PROBE = __name__
_STEMS = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce", "broadcast", "gather", "scatter")
# torch renames these from version to version.
METHODS = [name for name in dir(dist.ProcessGroup) if name.lstrip("_").startswith(_STEMS)] + ["barrier", "send", "recv"]


def install(folder):
    ticket = msgspec.json.decode(os.environ[TICKET], type=Ticket)
    recorder = Recorder(folder / f"collectives-{ticket.pool}-{ticket.rank}.jsonl")
    for kind in METHODS:
        _record_method(recorder, ticket.pool, kind)

    batch_isend_irecv, link_group, form_groups = dist.batch_isend_irecv, rendezvous.link_group, RoleHost.form_groups

    def batched(operations):
        with recorder.batch():
            return batch_isend_irecv(operations)

    def recorded_link(store, name, rank, size, backend, timeout):
        return _LinkGroup(link_group(store, name, rank, size, backend, timeout), f"{name} link", recorder)

    def form_then_load(host, models):
        form_groups(host, models)
        recorder.starting = False

    dist.batch_isend_irecv = batched
    rendezvous.link_group = recorded_link
    RoleHost.form_groups = form_then_load


class Recorder:
    def __init__(self, path):
        self.starting = True  # until the engine's models begin to load
        self._file = path.open("w", buffering=1)
        self._batch = None

    @contextlib.contextmanager
    def batch(self):
        self._batch = []
        try:
            yield
        finally:
            launch, self._batch = self._batch, None
            print(json.dumps(launch), file=self._file)

    def note(self, name, group, kind, arguments):
        if group.size() == 1:
            return
        operation = describe(kind, arguments, group.size())
        operation |= {"group": name, "rank": group.rank(), "ranks": group.size(), "starting": self.starting}
        operation["communicator"] = name
        if self._batch is not None:
            self._batch.append(operation)
            return
        if "peer" in operation:  # see ProcessGroupNCCL::pointToPoint
            operation["communicator"] = f"{name}, pair {sorted([group.rank(), operation['peer']])}"
        print(json.dumps([operation]), file=self._file)


def describe(kind, arguments, ranks):
    """What the peers must agree on, from the arguments of a ProcessGroup's method."""
    tensors = list(tensors_in(arguments))
    operation = {
        "kind": kind,
        "dtypes": sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}),
        "sizes": [tensor.numel() for tensor in tensors],
        "contiguous": all(tensor.is_contiguous() for tensor in tensors),
    }
    options = arguments[-1] if arguments else None
    if hasattr(options, "rootRank"):
        operation["root"] = options.rootRank
    if hasattr(options, "reduceOp"):
        operation["reduction"] = options.reduceOp.op.name
    if kind in ("send", "recv"):
        operation["peer"] = arguments[1]
    elif kind in ("gather", "scatter"):  # only the root has the list, a tensor for each rank
        operation["sizes"] = sorted(set(operation["sizes"]))
    elif kind in ("alltoall_base", "all_to_all_single"):
        operation["sizes"] = []
        operation["receives"] = _split_sizes(arguments[0], arguments[2], ranks)
        operation["sends"] = _split_sizes(arguments[1], arguments[3], ranks)
    return operation


def tensors_in(value):
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def _split_sizes(tensor, rows, ranks):
    if len(rows) == 0:
        return [tensor.numel() // ranks] * ranks
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]


def _record_method(recorder, pool, kind):
    original = getattr(dist.ProcessGroup, kind)

    def method(group, *arguments, **keywords):
        name = f"{pool} group {group.group_name}"
        recorder.note(name, group, kind, (*arguments, *keywords.values()))
        return original(group, *arguments, **keywords)

    setattr(dist.ProcessGroup, kind, method)


class _LinkGroup:
    """A gloo group that batches as ProcessGroupNCCL does: in a batch, only the batch's end gives a handle."""

    supports_coalescing = True

    def __init__(self, group, name, recorder):
        self._group, self._name, self._recorder = group, name, recorder
        self._batch = contextlib.ExitStack()
        self._works = None

    def size(self):
        return self._group.size()

    def _start_coalescing(self):
        self._batch.enter_context(self._recorder.batch())
        self._works = []

    def _end_coalescing(self):
        self._batch.close()
        (work,), self._works = self._works, None
        return work

    def __getattr__(self, kind):
        def method(*arguments):
            self._recorder.note(self._name, self._group, kind, arguments)
            work = getattr(self._group, kind)(*arguments)
            if self._works is None:
                return work
            self._works.append(work)
            return None

        return method
