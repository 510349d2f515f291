"""Where images lie in a packed row, and the positions that they give to the tokens around them."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from suite.batch.groups import Array, Group, Image


class PlacedImage(Struct, frozen=True):
    number: int  # among the row's distinct images
    places: Array  # of its tokens in the row
    keys: Array  # the places of its sequence, from the start to its last token


class RowImages(Struct, frozen=True):
    distinct: list[Image]
    placed: list[PlacedImage]  # in the row's order
    positions: Array | None  # [3, tokens] for M-RoPE: the time, the row and the column

    def within(self, stretch: range) -> list[int]:
        """The numbers of the images that have tokens in this stretch of the row."""
        inside = (each for each in self.placed if each.places[0] < stretch.stop and each.places[-1] >= stretch.start)
        return list(dict.fromkeys(each.number for each in inside))


def numbered(groups: Sequence[Group]) -> tuple[Sequence[Group], list[Image]]:
    """The distinct images, and groups in which the n-th stands as -1 - n. Unlike marks, these never coincide."""
    distinct: dict[object, Image] = {}
    for group in groups:
        for image in group.images:
            distinct.setdefault(image.identity, image)
    numbers = {identity: number for number, identity in enumerate(distinct)}

    def renumbered(tokens: Array, group: Group) -> Array:
        unknown = tokens < 0
        if not unknown.any():
            return tokens
        new = tokens.copy()
        for image in group.images:
            marked = tokens == image.mark
            new[marked] = -1 - numbers[image.identity]
            unknown &= ~marked
        if unknown.any():
            raise ValueError("a group has the tokens of an image that is not among its `images`")
        return new

    def renumber(group: Group) -> Group:
        branches = [replace(branch, tokens=renumbered(branch.tokens, group)) for branch in group.branches]
        return replace(group, prefix=renumbered(group.prefix, group), branches=branches)

    return list(map(renumber, groups)), list(distinct.values())


def place_images(distinct: list[Image], segments: list[Array], keys: list[Array]) -> RowImages | None:
    """`segments` has each one's `numbered` tokens, and `keys` the places of its prefix and itself."""
    placed = []
    for tokens, history in zip(segments, keys, strict=True):
        waiting = np.flatnonzero(tokens < 0)
        before = len(history) - len(tokens)
        while len(waiting):
            number = -1 - int(tokens[waiting[0]])
            own, waiting = np.split(waiting, [distinct[number].tokens])
            if np.count_nonzero(tokens[own] == -1 - number) < distinct[number].tokens:
                raise ValueError(f"a sequence has only some of the tokens of {distinct[number].path}")
            placed.append(PlacedImage(number, history[before + own], history[: before + own[-1] + 1]))
    if not placed:
        return None
    has_grids = distinct[placed[0].number].grid is not None
    return RowImages(distinct, placed, _positions(distinct, placed, segments, keys) if has_grids else None)


def _positions(distinct: list[Image], placed: list[PlacedImage], segments: list[Array], keys: list[Array]) -> Array:
    """An image's tokens count rows and columns from where it starts. The text goes on after its longer side."""
    size = sum(map(len, segments))
    steps = np.ones(size, np.int64)  # from each token to the next
    offsets = np.zeros((3, size), np.int64)
    for each in placed:
        grid = distinct[each.number].grid
        assert grid
        steps[each.places] = 0
        steps[each.places[-1]] = max(grid)
        offsets[1:, each.places] = np.indices(grid).reshape(2, -1)
    starts = [
        (steps[history].cumsum() - steps[history])[-len(own) :] for own, history in zip(segments, keys, strict=True)
    ]
    return np.concatenate(starts) + offsets
