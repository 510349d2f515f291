"""A data set's rows as a user's method sees them."""

from collections.abc import Sequence
from typing import Any, overload

from suite.batch.groups import Example
from suite.data.dataset import Dataset

Row = dict[str, Any]


def row_of(example: Example) -> Row:
    return {**example.columns, "prompt": example.prompt}


class Rows(Sequence[Row]):
    """Each is read from disk when it is asked for."""

    def __init__(self, examples: Dataset | Sequence[Example]) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return row_of(self.examples[index])
