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
_MOST_TURNS = 60
_THUMBNAIL = 192, 192


def keep(shown: list[Shown], step: int, steps_in_all: int, rows: list[LogRow]) -> None:
    """Add the first prompt of `rows`. The run's first and latest steps are always kept, and some evenly between."""
    group = sorted((row for row in rows if _question(row) == _question(rows[0])), key=_reward, reverse=True)
    best_and_worst = [group[0], group[-1]] if len(group) > 1 else group
    ends = [(_completion(row), row["reward"]) for row in best_and_worst]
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


def _completion(row: LogRow) -> str:
    """An episode is shown whole: each branch with its turns and calls, where each long turn loses its middle."""
    if row.get("failure"):
        return _text(f"[left out] {row['failure']}")
    if branches := row.get("branches"):
        return "\n\n".join(
            f"[branch {number}]\n{_turns(each)}" for number, each in enumerate(branches[:_MOST_TURNS], 1)
        )
    return _turns(row["messages"]) if row.get("messages") else _text(row["completion"])


def _turns(messages: list[LogRow]) -> str:
    texts = [_text([message]) for message in messages]
    if len(texts) > _MOST_TURNS:
        texts[_MOST_TURNS // 2 : -_MOST_TURNS // 2] = [f"[... {len(texts) - _MOST_TURNS} turns ...]"]
    return "\n".join(texts)


def _text(value: Any) -> str:
    text = redact(value if isinstance(value, str) else "\n".join(map(_turn, value or ())))
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}\n[... {len(text) - _LONGEST} characters ...]\n{text[-_LONGEST // 2 :]}"
    return printable(text.expandtabs(4))


def _turn(message: LogRow) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False, default=str) if message.get("tool_calls") else ""
    reasoning = f"<think>{message['reasoning_content']}</think>" if message.get("reasoning_content") else ""
    return f"{message.get('role')}: {reasoning}{message.get('content') or ''}{calls}"
