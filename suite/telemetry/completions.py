"""Choosing the few completions that the report and wandb show."""

import base64
import contextlib
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.common.json_log import LogRow
from suite.common.secrets import redact
from suite.data.image_processor import decode
from suite.data.image_text import MARK
from suite.telemetry.display import printable
from suite.telemetry.usage_record import Shown

if TYPE_CHECKING:
    import PIL.Image

_KEPT = 12  # prompts, spread over the run
_LONGEST = 1500  # characters
_MOST_IMAGES = 4
_THUMBNAIL = 192, 192


def keep(shown: list[Shown], step: int, steps_in_all: int, rows: list[LogRow]) -> None:
    """Add the first prompt of `rows`. The run's first and latest steps are always kept, and some evenly between."""
    group = sorted((row for row in rows if _question(row) == _question(rows[0])), key=_reward, reverse=True)
    best_and_worst = [group[0], group[-1]] if len(group) > 1 else group
    ends = [(_text(row["completion"]), row["reward"]) for row in best_and_worst]
    every = math.ceil(steps_in_all / _KEPT)
    shown[:] = [each for each in shown if each.step < step and (each is shown[0] or each.step % every == 0)]
    del shown[1:-_KEPT]  # a run that was made longer has more
    shown.append(Shown(step, _text(rows[0]["prompt"]), ends, group[0].get("images", [])[:_MOST_IMAGES]))


def thumbnails(paths: list[str]) -> list["PIL.Image.Image"]:
    """Of the files that can still be read."""
    pictures = []
    for path in paths:
        with contextlib.suppress(OSError):
            pictures.append(decode(Path(path).read_bytes()))
    for picture in pictures:
        picture.thumbnail(_THUMBNAIL)
    return pictures


def thumbnail_addresses(paths: list[str]) -> Iterator[str]:
    """For a page that loads nothing."""
    for picture in thumbnails(paths):
        picture.save(file := io.BytesIO(), "PNG")
        yield f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _question(row: LogRow) -> object:
    """Rows may differ in their image alone. A tool's images come after the row's."""
    return row["prompt"], row.get("images", [])[: str(row["prompt"]).count(MARK)]


def _reward(row: LogRow) -> float:
    return -math.inf if row["reward"] is None else row["reward"]


def _text(value: Any) -> str:
    text = redact(value if isinstance(value, str) else "\n".join(map(_turn, value or ())))
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}\n[... {len(text) - _LONGEST} characters ...]\n{text[-_LONGEST // 2 :]}"
    return printable(text.expandtabs(4))


def _turn(message: LogRow) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False, default=str) if message.get("tool_calls") else ""
    return f"{message.get('role')}: {message.get('content') or ''}{calls}"
