"""Weights as one stream of bounded buckets. Both ends work out the buckets from the shapes, so only data travels."""

from collections.abc import Iterable, Iterator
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


@dataclass(frozen=True)
class Bucket:
    spans: list[RowSpan]
    data: Tensor  # flat

    def __iter__(self) -> Iterator[Rows]:
        parts = self.data.split([span.rows * span.columns for span in self.spans])
        for span, part in zip(self.spans, parts, strict=True):
            yield span.name, span.first_row, part.view(span.rows, span.columns)


def buckets(shapes: Shapes, bucket_bytes: int, dtype: torch.dtype, device: torch.device) -> Iterator[Bucket]:
    """Unfilled buckets that take turns in two buffers: one stays valid while the next is being filled."""
    plan = _plan(shapes, bucket_bytes // dtype.itemsize)
    sizes = [sum(span.rows * span.columns for span in spans) for spans in plan]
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


def _plan(shapes: Shapes, capacity: int) -> list[list[RowSpan]]:
    """A weight that does not fit is cut between rows."""
    plan: list[list[RowSpan]] = []
    room = 0
    for name, shape in shapes.items():
        (rows, columns), row = matrix_shape(shape), 0
        while row < rows:
            if room < columns:
                plan.append([])
                room = max(capacity, columns)
            count = min(rows - row, room // columns)
            plan[-1].append(RowSpan(name, row, count, columns))
            row, room = row + count, room - count * columns
    return plan
