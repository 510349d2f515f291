"""Tokenising a long text a window at a time. `tokenizers` needs some 350 bytes for each character of one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from suite.batch.groups import Array
from suite.data.row_notices import RowError

WINDOW = 2**18  # characters
_OVERLAP = 256  # tokens


class Encoded(NamedTuple):
    ids: Array
    starts: Array  # each token's first character
    ends: Array


def encode_in_windows(encode: Callable[[str], Any], text: str) -> Encoded:
    """Neighbouring windows overlap, and are joined in the middle of that, where both start a token."""

    def window(at: int) -> Array:
        encoding = encode(text[at : at + WINDOW])
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + at
        return np.vstack([np.array(encoding.ids, np.int32), offsets.T])

    parts, at = [window(0)], 0
    while at + WINDOW < len(text):
        starts = parts[-1][1]
        if len(starts) <= _OVERLAP or starts[-_OVERLAP] <= at:
            raise _unsplittable(at)
        at = int(starts[-_OVERLAP])
        following = window(at)
        shared = np.intersect1d(starts[-_OVERLAP * 3 // 4 : -_OVERLAP // 4], following[1])
        if not len(shared):
            raise _unsplittable(at)
        seam = shared[len(shared) // 2]
        parts[-1:] = parts[-1][:, starts < seam], following[:, following[1] >= seam]
    return Encoded(*np.hstack(parts))


def _unsplittable(at: int) -> RowError:
    return RowError("it has a very long stretch without a break between words; split it", f"near character {at:,}")
