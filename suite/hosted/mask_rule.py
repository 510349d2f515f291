"""What a hosted model gets in place of a tokens x tokens mask: the rule that transformers would have filled it by."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from transformers import masking_utils

from suite.hosted.context import UnsupportedBlock

_CAUSAL_PARTS = {"causal_mask_function", "sliding_window_overlay", "and_masks"}
_IMAGE_PARTS = {"or_masks", "blockwise_overlay"}  # two-way attention within an image, and rows hold text alone


class _NotATensor(UnsupportedBlock, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class MaskRule:
    def __init__(self, function: Callable[..., Any]) -> None:
        parts = list(_parts(function))
        self._names = {name for name, _ in parts}
        self._windows = [captured["sliding_window"] for name, captured in parts if name == "sliding_window_overlay"]

    def window(self) -> int | None:
        """How many keys a token sees. It raises unless the rule is causal attention, with or without a window."""
        if "causal_mask_function" not in self._names:
            raise UnsupportedBlock("its attention is not causal")
        if "chunked_overlay" in self._names:
            raise UnsupportedBlock("its attention is cut into chunks")
        if self._names - _CAUSAL_PARTS not in (set(), _IMAGE_PARTS):
            raise UnsupportedBlock("its attention mask is neither causal nor a sliding window")
        return min(self._windows, default=None)

    def __getitem__(self, index: Any) -> "MaskRule":
        """Only a slice that leaves nothing out, as Gemma 4 takes."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            self._refuse()
        return self

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise _NotATensor("its layers compute with the attention mask themselves")

    __getattr__ = __torch_function__ = _refuse


def _parts(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A rule is a nest of closures. For each: the name of the function that made it, and what it captured."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells}
    yield function.__qualname__.partition(".")[0], captured
    for part in captured.get("mask_functions", ()):
        yield from _parts(part)


def ignore_positions_in_masks(implementation: str) -> None:
    """transformers searches the positions for packed sequences, which makes the host wait. The context knows them.

    Models of any other attention implementation are not affected.
    """
    own = masking_utils._preprocess_mask_arguments
    signature = inspect.signature(own)

    @functools.wraps(own)
    def preprocess(*given: Any, **keywords: Any) -> Any:
        arguments = signature.bind(*given, **keywords).arguments
        if arguments["config"]._attn_implementation == implementation:
            arguments["position_ids"] = None
        return own(**arguments)

    masking_utils._preprocess_mask_arguments = preprocess
