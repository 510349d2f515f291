"""What can be said about the data without a tokenizer, quickly enough for `plan`."""

from itertools import islice
from pathlib import Path

from suite.batch.groups import RowKind
from suite.common.errors import ConfigError
from suite.config.data import BUILT_IN_TEMPLATES, DataSettings, Spec
from suite.data.columns import Columns
from suite.data.image_cells import ImageCells
from suite.data.row_notices import RowError, Tally
from suite.data.rows import READERS
from suite.data.selection import held_out
from suite.data.sources import Source, find_source, needs_hub_library

_FIRST_ROWS = 100
_CHEAP_BYTES = 4 * 2**20
_MOST_REPEATED = 10**8  # rows; each takes some tens of bytes in the indices and the order


def check_sources(settings: DataSettings, kind: RowKind) -> None:
    """Local sources exist, and each has a usable row among its first ones."""
    check_settings(settings, kind)
    for spec, validation in specs_of(settings):
        if not needs_hub_library(spec):
            _check_first_rows(find_source(spec, validation), settings, kind)
            if (spec.sample or 0) > _MOST_REPEATED:
                check_repeats(spec, _count(spec, validation, settings))


def check_repeats(spec: Spec, available: int | None) -> None:
    if spec.sample and available and spec.sample > max(available, _MOST_REPEATED):
        problem = f"{spec} would repeat {available:,} rows to more than {_MOST_REPEATED:,}"
        raise ConfigError(f"{problem}. Remove `#{spec.sample}` to take all, and repeat them with `num_train_epochs`.")


def specs_of(settings: DataSettings) -> list[tuple[Spec, bool]]:
    """Each source, and whether it is for validation."""
    train = [(Spec.parse(text), False) for text in settings.dataset]
    return train + [(Spec.parse(text), True) for texts in settings.validation_sets.values() for text in texts]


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
            row = Columns(value, settings.columns)
            ImageCells.lift(row)
            READERS[kind](row, settings)
        except RowError as error:
            dropped.add(error.reason, place, error.detail)
            if settings.strict:
                raise refuse_dropped(dropped, source) from None
        else:
            return
    raise refuse_empty(dropped, source, f" among its first {_FIRST_ROWS}" if dropped.total == _FIRST_ROWS else "")


def count_rows(settings: DataSettings) -> tuple[int, int] | None:
    """Training and validation rows before any is dropped, or None where counting would take long."""
    trained = validated = 0
    for spec, validation in specs_of(settings):
        splits = not validation and held_out(2, settings)
        rows = spec.sample if spec.sample and not splits else _count(spec, validation, settings)
        if rows is None:
            return None
        wanted = spec.sample or rows
        held = wanted if validation else held_out(min(wanted, rows), settings)
        trained += wanted - held
        validated += held
    return trained, validated


def _count(spec: Spec, validation: bool, settings: DataSettings) -> int | None:
    if needs_hub_library(spec):
        return None
    source = find_source(spec, validation)
    # Compressed rows are many to the byte.
    sizes = (p.stat().st_size * (8 if p.suffix.lower() in (".gz", ".zst", ".parquet") else 1) for p in source.files)
    return source.count(settings) if sum(sizes) <= _CHEAP_BYTES else None
