"""What can be said about the data without a tokenizer, quickly enough for `plan`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from suite.batch.groups import RowKind
from suite.common.errors import ConfigError
from suite.config.data import BUILT_IN_TEMPLATES, DataSettings, Spec
from suite.data.columns import Columns
from suite.data.row_notices import RowError, Tally
from suite.data.rows import READERS
from suite.data.selection import held_out
from suite.data.sources import Source, find_source, needs_hub_library

_FIRST_ROWS = 100
_CHEAP_BYTES = 4 * 2**20


def check_sources(settings: DataSettings, kind: RowKind) -> None:
    """Local sources exist, and each has a usable row among its first ones."""
    check_settings(settings, kind)
    for validation, texts in ((False, settings.dataset), (True, settings.val_dataset)):
        for spec in map(Spec.parse, texts):
            if not needs_hub_library(spec):
                _check_first_rows(find_source(spec, validation), settings, kind)


def check_settings(settings: DataSettings, kind: RowKind) -> None:
    template = settings.chat_template
    if template and template not in BUILT_IN_TEMPLATES and not Path(template).is_file():
        raise ConfigError(f"chat_template: {template} does not exist. Relative paths start from {Path.cwd()}.")
    if kind == "prompt" and settings.truncation_strategy == "right":
        raise ConfigError("truncation_strategy: right would cut off the generation prompt. Use left or delete.")
    if kind in ("embedding", "reranker", "generative_reranker") and settings.truncation_strategy == "left":
        raise ConfigError("truncation_strategy: left would cut off the query. Use right or delete.")


def refuse_dropped(dropped: Tally, source: Source) -> ConfigError:
    return ConfigError(f"{dropped.earliest(source.names)}. Without `strict: true` such rows are dropped.")


def refuse_empty(dropped: Tally, source: Source, among: str = "") -> ConfigError:
    reasons = dropped.lines(source.names) or ["It is empty."]
    return ConfigError("\n  ".join([f"{source.spec.name} has no usable row{among}.", *reasons]))


def _check_first_rows(source: Source, settings: DataSettings, kind: RowKind) -> None:
    dropped = Tally()
    for place, value in islice(source.rows(settings), _FIRST_ROWS):
        try:
            READERS[kind](Columns(value, settings.columns), settings)
        except RowError as error:
            dropped.add(error.reason, place, error.detail)
            if settings.strict:
                raise refuse_dropped(dropped, source) from None
        else:
            return
    raise refuse_empty(dropped, source, f" among its first {_FIRST_ROWS}" if dropped.total == _FIRST_ROWS else "")


def count_rows(settings: DataSettings) -> tuple[int, int] | None:
    """Training and validation rows before any is dropped, or None where counting would take long."""
    try:
        train = list(_counts(settings.dataset, settings, validation=False))
        validation = sum(wanted for wanted, _ in _counts(settings.val_dataset, settings, validation=True))
    except _NotCheapError:
        return None
    held = sum(held_out(distinct, settings) for _, distinct in train)
    return sum(wanted for wanted, _ in train) - held, validation + held


class _NotCheapError(Exception):
    pass


def _counts(texts: tuple[str, ...], settings: DataSettings, validation: bool) -> Iterator[tuple[int, int]]:
    """Each source's rows, with and without those that `#N` repeats."""
    for spec in map(Spec.parse, texts):
        if spec.sample and (validation or not held_out(2, settings)):
            yield spec.sample, spec.sample
            continue
        if needs_hub_library(spec):
            raise _NotCheapError
        source = find_source(spec, validation)
        # Compressed rows are many to the byte.
        sizes = (p.stat().st_size * (8 if p.suffix.lower() in (".gz", ".zst", ".parquet") else 1) for p in source.files)
        if sum(sizes) > _CHEAP_BYTES:
            raise _NotCheapError
        rows = source.count(settings)
        yield spec.sample or rows, min(spec.sample or rows, rows)
