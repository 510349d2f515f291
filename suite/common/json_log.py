"""The run folder's JSON files."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from suite.common.secrets import redact

log = logging.getLogger(__name__)

LogRow = dict[str, Any]

_MOST_HELD = 2**26  # bytes that wait for room on the disk


def replace_text(path: Path, lines: Iterable[str]) -> None:
    """A reader, or a kill, meets either the old file or the new one."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_json(path: Path, value: Any) -> None:
    replace_text(path, [json.dumps(value, indent=2) + "\n"])


def put_aside(path: Path) -> None:
    """Move what an earlier run left in the run folder to its logs."""
    if path.exists():
        path.rename(path.parent / "logs" / f"before-{time.strftime('%Y%m%d-%H%M%S')}-{path.name}")


def redacted(value: Any) -> Any:
    """A JSON value without the secrets in its texts."""
    if isinstance(value, dict):
        return {key: redacted(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redacted, value))
    return redact(value) if isinstance(value, str) else value


class JsonlLog:
    """A JSON Lines file whose rows each have a `step`. Rows that a full disk refuses are written with the next ones."""

    def __init__(self, path: Path) -> None:
        self._path, self._held = path, b""

    def __iter__(self) -> Iterator[LogRow]:
        if self._path.exists():
            with self._path.open("rb") as file:
                yield from (row for line in file if (row := _row(line)) is not None)

    def append(self, rows: Iterable[LogRow]) -> None:
        waiting = bool(self._held)
        if len(self._held) < _MOST_HELD:
            self._held += "".join(map(_line, rows)).encode(errors="replace")
        try:
            with self._path.open("a+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a kill
                data = b"\n" + self._held if cut else self._held
                try:
                    while data:
                        data = data[file.write(data) :]
                except OSError:
                    file.truncate(size)
                    raise
            self._held = b""
        except OSError as error:
            if not waiting:
                log.warning("Warning: cannot write %s (%s). Its rows wait in memory.", self._path, error.strerror)

    def flush(self) -> bool:
        """Try again to write the rows that wait. Return whether none is left."""
        if self._held:
            self.append(())
        return not self._held

    def rewrite(self, rows: Iterable[LogRow]) -> None:
        replace_text(self._path, map(_line, rows))

    def rewind(self, step: int, without: Iterable[str] = ()) -> None:
        """Keep the rows that a checkpoint of `step` covers, so that a resumed run logs each step once."""
        dropped = set(without)
        if step == 0:  # starting over
            put_aside(self._path)
        elif self._path.exists():
            self.rewrite({key: row[key] for key in row if key not in dropped} for row in self if row["step"] <= step)

    def amend(self, values: LogRow, having: str = "step") -> None:
        """Add values to the last row that has the key `having`."""
        self.append(())
        try:
            lines = self._path.read_bytes().splitlines(keepends=True)
            for index in reversed(range(len(lines))):
                if having in (row := _row(lines[index]) or {}):
                    lines[index] = _line(row | values).encode()
                    return replace_text(self._path, (line.decode(errors="replace") for line in lines))
        except OSError as error:
            log.warning("Warning: cannot add %s to %s (%s).", ", ".join(values), self._path, error.strerror)


def _line(row: LogRow) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"


def _row(line: bytes) -> LogRow | None:
    """None for a line that a kill has cut."""
    try:
        return msgspec.json.decode(line, type=dict)
    except (msgspec.MsgspecError, UnicodeError):
        return None
