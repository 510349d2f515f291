"""The run folder's JSON files."""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def replace_text(path: Path, lines: Iterable[str]) -> None:
    """A reader, or a kill, meets either the old file or the new one."""
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    replace_text(path, [json.dumps(value, indent=2) + "\n"])


class Journal:
    """A JSON Lines file whose rows each have a `step`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[Row]:
        if self._path.exists():
            with self._path.open(encoding="utf-8") as file:
                yield from (json.loads(line) for line in file if line.endswith("}\n"))  # a kill can cut the last

    def append(self, rows: Iterable[Row]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(map(_line, rows))

    def rewrite(self, rows: Iterable[Row]) -> None:
        replace_text(self._path, map(_line, rows))

    def rewind(self, step: int, without: Iterable[str] = ()) -> None:
        """Keep the rows that a checkpoint of `step` covers, so that a resumed run logs each step once."""
        dropped = set(without)
        if self._path.exists() and step == 0:  # starting over: what an earlier run logged is put aside
            self._path.rename(self._path.parent / "logs" / f"before-{time.strftime('%Y%m%d-%H%M%S')}-{self._path.name}")
        elif self._path.exists():
            self.rewrite({key: row[key] for key in row if key not in dropped} for row in self if row["step"] <= step)

    def amend(self, values: Row, having: str = "step") -> None:
        """Add values to the last row that has the key `having`."""
        rows = list(self)
        next((row for row in reversed(rows) if having in row), {}).update(values)
        self.rewrite(rows)


def _line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"
