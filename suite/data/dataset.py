"""The training and validation examples that the settings describe."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np

from suite.batch.groups import Array, Example, RowKind
from suite.config.data import DataSettings
from suite.data.check import check_repeats, check_settings, specs_of
from suite.data.examples import ExampleMaker
from suite.data.image_processor import ImageProcessor
from suite.data.selection import choose, held_out, repeat
from suite.data.sources import find_source
from suite.data.token_cache import TokenCache
from suite.data.tokenise import Digests, tokenise
from suite.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class SourceSlice:
    """Some examples of one source."""

    cache: TokenCache
    digests: Digests
    indices: Array


class Dataset:
    """Examples in file order, read from disk one at a time."""

    def __init__(self, parts: list[SourceSlice]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(len(part.indices) for part in parts)]
        self.fingerprint = _fingerprint([(part.digests.now, part.indices) for part in parts])
        self.columns = set[str]().union(*(part.cache.summary.columns for part in parts))
        self.has_images = any(part.cache.summary.has_images for part in parts)
        self.classes = set[bool]().union(*(part.cache.summary.classes for part in parts))

    def was_read_otherwise(self, fingerprint: str | None) -> bool:
        """Whether the first release stored that for these same rows, some of which it read wrongly."""
        released = _fingerprint([(part.digests.released, part.indices) for part in self._parts])
        return fingerprint == released != self.fingerprint

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        part = self._parts[number]
        return part.cache[int(part.indices[index - self._starts[number]])]

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


def _fingerprint(parts: list[tuple[str, Array]]) -> str:
    whole = hashlib.sha256()
    for digest, indices in parts:
        whole.update(digest.encode())
        whole.update(indices.data)
    return whole.hexdigest()[:32]


@dataclass(frozen=True)
class Data:
    train: Dataset
    validation: Dataset  # all the sets together
    validation_sets: dict[str, Dataset]  # one without a name has the empty one
    notices: list[str]
    dropped: int = 0  # rows

    @property
    def has_images(self) -> bool:
        return self.train.has_images or self.validation.has_images


def load_data(
    settings: DataSettings,
    kind: RowKind,
    tokenizer: Tokenizer,
    *,
    max_length: int,
    seed: int,
    loss: str | None = None,
    tools: list[dict[str, Any]] | None = None,
    images: ImageProcessor | str = "it has no vision tower",
    keeps_teacher: bool = False,
) -> Data:
    """`loss` names a retrieval loss, whose rows must suit it. `tools` are shown in every prompt.

    `images` is the model's processor, or says why the model takes no images.
    """
    check_settings(settings, kind)
    maker = ExampleMaker(settings, kind, tokenizer, max_length, loss, tools, images, keeps_teacher)
    draw = seed if settings.dataset_shuffle else None
    # Every source is found first, so that a misspelt one does not wait for the others' tokens.
    sources = [(find_source(spec, validates), validates) for spec, validates in specs_of(settings)]
    train: list[SourceSlice] = []
    validation: list[SourceSlice] = []
    notices, dropped = [], 0
    if settings.val_dataset and settings.split_dataset_ratio:
        notices.append("split_dataset_ratio is not used, because val_dataset is given")
    for source, validates in sources:
        cache, digests = tokenise(source, maker, draw)
        summary = cache.summary
        dropped += summary.dropped.total
        notices += source.notices
        notices += [f"Dropped {line}" for line in summary.dropped.lines(source.names)]
        notices += [f"Kept {line}" for line in summary.noted.lines(source.names, shown=1)]

        held = 0 if validates else held_out(len(cache), settings)
        kept = choose(len(cache) - held, len(cache), draw)
        indices = np.flatnonzero(kept)
        if source.spec.sample and summary.available and source.spec.sample > summary.available:
            check_repeats(source.spec, summary.available)
            # Repeating after the split keeps copies of validation rows out of training.
            indices = repeat(indices, len(cache) * source.spec.sample // summary.available - held, draw)
            notices.append(f"{source.spec} has only {summary.available:,} rows, so they are repeated")
        (validation if validates else train).append(SourceSlice(cache, digests, indices))
        if held:
            validation.append(SourceSlice(cache, digests, np.flatnonzero(~kept)))
    return Data(Dataset(train), Dataset(validation), _sets(settings, validation), notices, dropped)


def _sets(settings: DataSettings, slices: list[SourceSlice]) -> dict[str, Dataset]:
    if not settings.val_dataset:  # the rows are held out
        return {"": Dataset(slices)}
    in_order = iter(slices)
    return {name: Dataset(list(islice(in_order, len(texts)))) for name, texts in settings.validation_sets.items()}
