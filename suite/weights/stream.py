"""Weights as one stream of bounded buckets. Both ends work out the buckets from the shapes, so only data travels."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from suite.common import heartbeat
from suite.models.architecture import Shapes
from suite.weights.pieces import matrix_shape

Rows = tuple[str, int, Tensor]  # a weight's name, the number of a row, and whole rows from there on


class RowSpan(NamedTuple):
    name: str
    first_row: int
    rows: int
    columns: int
    dtype: torch.dtype
    start: int  # in its bucket, in bytes

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns * self.dtype.itemsize


@dataclass(frozen=True)
class Bucket:
    spans: list[RowSpan]
    data: Tensor  # flat, in the model's dtype. The bytes of a weight with a dtype of its own lie here unchanged.

    def __iter__(self) -> Iterator[Rows]:
        raw = self.data.view(torch.uint8)
        for span in self.spans:
            part = raw[span.start : span.stop].view(span.dtype)
            yield span.name, span.first_row, part.view(span.rows, span.columns)


def buckets(
    shapes: Shapes,
    bucket_bytes: int,
    dtype: torch.dtype,
    device: torch.device,
    own_dtypes: Mapping[str, str] | None = None,
) -> Iterator[Bucket]:
    """Unfilled buckets that take turns in two buffers: one stays valid while the next is being filled.

    A weight travels as `dtype`, unless `own_dtypes` names another for it.
    """
    plan = _plan(shapes, bucket_bytes, dtype, own_dtypes or {})
    sizes = [math.ceil(spans[-1].stop / dtype.itemsize) for spans in plan]
    buffers = [torch.empty(max(sizes), dtype=dtype, device=device) for _ in plan[:2]]
    for index, (spans, size) in enumerate(zip(plan, sizes, strict=True)):
        heartbeat.beat()
        yield Bucket(spans, buffers[index % 2][:size])


def whole_weights(stream: Iterable[Rows], shapes: Shapes) -> Iterator[tuple[str, Tensor]]:
    """Each weight in memory of its own, which later buckets do not overwrite."""
    for name, first_row, rows in stream:
        if not first_row:
            weight = rows.new_empty(matrix_shape(shapes[name]))
        weight[first_row : first_row + len(rows)] = rows
        if first_row + len(rows) == len(weight):
            yield name, weight.view(shapes[name])


def stream_bytes(shapes: Shapes, dtype: torch.dtype, own_dtypes: Mapping[str, str]) -> int:
    return sum(math.prod(shape) * _dtype_of(name, dtype, own_dtypes).itemsize for name, shape in shapes.items())


def _dtype_of(name: str, dtype: torch.dtype, own_dtypes: Mapping[str, str]) -> torch.dtype:
    return getattr(torch, own_dtypes[name]) if name in own_dtypes else dtype


def _plan(shapes: Shapes, bucket_bytes: int, dtype: torch.dtype, own_dtypes: Mapping[str, str]) -> list[list[RowSpan]]:
    """A weight that does not fit is cut between rows."""
    plan: list[list[RowSpan]] = []
    used = capacity = 0
    for name, shape in shapes.items():
        rows, columns = matrix_shape(shape)
        own_dtype = _dtype_of(name, dtype, own_dtypes)
        row_bytes = columns * own_dtype.itemsize
        used += -used % own_dtype.itemsize
        row = 0
        while row < rows:
            if used + row_bytes > capacity:
                plan.append([])
                used = 0
                capacity = max(bucket_bytes, row_bytes)
            count = min(rows - row, (capacity - used) // row_bytes)
            plan[-1].append(RowSpan(name, row, count, columns, own_dtype, used))
            row += count
            used += count * row_bytes
    return plan
