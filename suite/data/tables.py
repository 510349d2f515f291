"""CSV and TSV files, parsed by `csv`, and Parquet and Arrow files, read by pyarrow.

The header is found here because `csv.Sniffer` cannot skip a title, and pyarrow's CSV reader gives no line numbers.
"""

import csv
import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from suite.common.errors import ConfigError
from suite.data.columns import canonical
from suite.data.lines import MAX_ROW, TOO_LARGE, Numbered, numbered_lines
from suite.data.row_notices import RowError, brief

_HEADER_SEARCH = 20  # lines
_DELIMITERS = ",\t;|"


def read_delimited(file: TextIO, name: str, known: Collection[str]) -> Iterator[Numbered]:
    """`known` has the column names by which the header and the delimiter are recognised."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = _lines(file, name)
    head = list(islice(lines, _HEADER_SEARCH))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, known, tabs_first=".tsv" in Path(name.lower()).suffixes)
    for number, line in enumerate(head[:start], 1):
        if line.strip(_DELIMITERS + ' \n"') and not line.lower().lstrip('"').startswith("sep="):
            yield number, RowError("it stands above the header; remove it", brief(line.strip()))
    records = _records(chain(head[start:], lines), start, delimiter, name)
    header = [cell.strip() for cell in next(records)[1]]
    while header and not header[-1]:
        header.pop()
    if repeated := [column for column, count in Counter(header).items() if column and count > 1]:
        raise ConfigError(f"{name}:{start + 1}: two columns are named {brief(repeated[0])}. Rename one.")
    for number, cells in records:
        if any(cell.strip() for cell in cells):
            yield number, _row(header, cells, delimiter)


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in numbered_lines(file):
        if isinstance(line, RowError):
            raise ConfigError(f"{name}:{number}: {line}.")
        yield line


def _find_header(head: list[str], known: Collection[str], tabs_first: bool) -> tuple[int, str]:
    """The line and delimiter that give the most known names; the earlier line wins a tie.

    Two are enough, and so is one that stands alone: a later `Question | Answer` is then a row of a one-column file.
    """
    delimiters = "\t" + _DELIMITERS if tabs_first else _DELIMITERS
    candidates = []
    for number, line in enumerate(head):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = {canonical(cell) for cell in cells} - {""}
            recognised = sum(name in known for name in names)
            rank = (2 if recognised == len(cells) == 1 else min(recognised, 2), bool(names), -number, len(names))
            candidates.append((rank, number, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _records(lines: Iterator[str], skipped: int, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    first = next(lines)
    seen: list[str] = []  # the lines of the current record

    def remembered() -> Iterator[str]:
        for line in chain([first], lines):
            seen.append(line)
            yield line

    # Spaces after a delimiter are part of the text, unless the header shows that they are style.
    spaced = delimiter + " " in first
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = skipped + reader.line_num + 1
        seen.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t" or len(seen) > 1:
                problem = TOO_LARGE if "limit" in str(error) else "a quotation mark is unmatched; double it"
                raise ConfigError(f"{name}:{number}: {problem} ({brief(seen[0])}).") from None
            cells = seen[0].removesuffix("\n").split("\t")  # many TSV writers never quote
        yield number, cells


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | RowError:
    if any(cell.strip() for cell in cells[len(header) :]):
        reason = f"it has more cells than the header; quote text that contains {delimiter!r}"
        return RowError(reason, f"{len(cells)} cells, not {len(header)}")
    if cells[: len(header)] == header:
        return RowError("it repeats the header; remove it")
    padded = chain(cells, [""] * len(header))
    return {column: cell for column, cell in zip(header, padded, strict=False) if column}


def read_columnar(path: Path) -> Iterator[Numbered]:
    """Rows are numbered from 1, in place of lines."""
    import pyarrow

    number = 0
    try:
        for batch in _batches(path):
            kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for start in range(0, len(batch), 256):
                part = batch.slice(start, 256)
                for index, row in enumerate(part.to_pylist(maps_as_pydicts="strict")):
                    number += 1
                    too_large = part.nbytes > MAX_ROW and part.slice(index, 1).nbytes > MAX_ROW
                    cells = {name: _as_written(cell, kinds[name]) for name, cell in row.items()}
                    yield number, RowError(TOO_LARGE) if too_large else cells
    except (pyarrow.ArrowException, KeyError) as error:
        raise ConfigError(f"{path} cannot be read as {path.suffix[1:]}: {error}. Write it again.") from None


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if path.suffix.lower() == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from table.iter_batches(256, use_threads=False)
        elif magic == b"ARROW1":
            table = pyarrow.ipc.open_file(file)
            yield from map(table.get_batch, range(table.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


def _as_written(value: Any, kind: Any) -> Any:
    """Undo what a schema does to JSON: it adds null fields to objects, and holds mixed values as text."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    elif isinstance(value, dict) and hasattr(kind, "fields"):
        return {f.name: _as_written(value[f.name], f.type) for f in kind if value[f.name] is not None}
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value
