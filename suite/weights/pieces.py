"""The map between a process's tensors and Hugging Face's. Every tensor counts as a matrix: a vector is one column."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0] if shape else 1, math.prod(shape[1:])


@dataclass(frozen=True, eq=False)
class Piece:
    """A rectangle of the weight `name`, stored contiguously in `tensor` from element `start` on."""

    name: str
    rows: range
    columns: range
    tensor: Tensor
    start: int = 0
    duplicate: bool = False  # another tensor- or pipeline-parallel rank holds the same rectangle, and speaks for it
    replica: int = 0  # this rank's place among the data-parallel ranks that hold it

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def within(self, like: Tensor) -> Tensor:
        """The same elements of a tensor that is shaped like `tensor`, such as its gradient."""
        return like.detach().view(-1)[self.start : self.start + self.size].view(len(self.rows), len(self.columns))

    @property
    def data(self) -> Tensor:
        return self.within(self.tensor)


class Pieces:
    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._by_name: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            if piece.size:
                self._by_name[piece.name].append(piece)

    def __iter__(self) -> Iterator[Piece]:
        return (piece for pieces in self._by_name.values() for piece in pieces)

    def view(self, names: Sequence[str]) -> Tensor:
        """The memory, flat, in which this process holds these whole weights one after another."""
        pieces = [self._by_name[name][0] for name in names]
        for piece, following in itertools.pairwise(pieces):
            assert following.tensor is piece.tensor and following.start == piece.start + piece.size, following.name
        return pieces[0].tensor.detach().view(-1)[pieces[0].start : pieces[-1].start + pieces[-1].size]

    def write(self, name: str, first_row: int, rows: Tensor) -> None:
        """Take what this process holds of these whole rows of a weight."""
        for own, theirs in self._overlaps(name, first_row, rows):
            own.copy_(theirs)

    def read(self, name: str, first_row: int, rows: Tensor) -> None:
        """Fill in what this process holds of these whole rows of a weight."""
        for own, theirs in self._overlaps(name, first_row, rows):
            theirs.copy_(own)

    def _overlaps(self, name: str, first_row: int, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for piece in self._by_name.get(name, ()):
            start, stop = max(piece.rows.start, first_row), min(piece.rows.stop, first_row + len(rows))
            if start < stop:
                theirs = rows[start - first_row : stop - first_row, piece.columns.start : piece.columns.stop]
                yield piece.data[start - piece.rows.start : stop - piece.rows.start], theirs
