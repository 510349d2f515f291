"""What the user watches: a progress bar on a terminal, plain lines elsewhere, and the same lines in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from suite.common import debugger
from suite.common.json_log import LogRow
from suite.common.secrets import redact

_HEADLINE = (
    "reward",
    "loss",
    "divergence",
    "teacher_kl",
    "value_loss",
    "accuracy",
    "mrr",
    "ndcg",
    "recall@1",
    "completion_length",
    "grad_norm",
)


def printable(text: str) -> str:
    """Users' and models' text must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _plain(text: str, encoding: str = "utf-8") -> str:
    return printable(redact(text)).encode(encoding, "backslashreplace").decode(encoding)


def _discard_output() -> None:
    """The reader has gone, as `head` does. The log still gets every line."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


def summary(row: LogRow, prefix: str = "") -> str:
    return "  ".join(f"{name} {row[prefix + name]:.4g}" for name in _HEADLINE if row.get(prefix + name) is not None)


def _phases(row: LogRow) -> str:
    """Those that take a tenth of the step or more, unless training takes nearly all."""
    shares = {key[5:]: row[key] / row["step_time"] for key in row if key.startswith("time/")}
    shown = [f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.1]
    return f" ({', '.join(shown)})" if shown and shares.get("train", 0) < 0.9 else ""


class Display:
    def __init__(self, log: Path) -> None:
        self._log = log
        # Rich alone would follow FORCE_COLOR, which a batch job inherits.
        terminal = None if sys.stdout and sys.stdout.isatty() else False
        self._console = Console(force_terminal=terminal, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._console.on_broken_pipe = _discard_output  # type: ignore[method-assign]  # rich's own would exit
        columns = (TextColumn("step {task.completed}/{task.total}"), BarColumn(20), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns, console=self._console, disable=not self._console.is_terminal, refresh_per_second=1
        )
        self._task: TaskID | None = None
        self._pace = 0.0  # seconds per step, smoothed

    def __enter__(self) -> Self:
        debugger.hide_progress = self._hidden
        return self

    def __exit__(self, *_: object) -> None:
        debugger.hide_progress = contextlib.nullcontext
        self.end_steps()

    def say(self, text: str) -> None:
        self.record(text)
        with contextlib.suppress(OSError):  # a batch log on a full disk
            self._console.print(_plain(text, self._console.encoding))

    def record(self, text: str) -> None:
        with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%F %T')} {_plain(text)}\n")

    def begin_steps(self, done: int, total: int) -> None:
        self._task, self._total = self._bar.add_task("", total=total, completed=done), total
        self._bar.start()

    def step(self, row: LogRow, logged: bool) -> None:
        assert self._task is not None
        self._pace += (row["step_time"] - self._pace) * (0.3 if self._pace else 1)
        left = f"{timedelta(seconds=round(self._pace * (self._total - row['step'])))} left"
        headline = "reward" if row.get("reward") is not None else "loss"
        self._bar.update(self._task, completed=row["step"], description=f"{summary({headline: row[headline]})}  {left}")
        if logged:
            line = f"step {row['step']}/{self._total}  {summary(row)}  {row['step_time']:.1f} s{_phases(row)}  {left}"
            show = self.record if self._console.is_terminal else self.say
            show(line)

    def end_steps(self) -> None:
        if self._task is not None:
            if self._console.is_terminal:
                self._bar.stop()
            self._bar.remove_task(self._task)
        self._task = None

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[None]:
        """While a debugger's prompt has the terminal."""
        shown = self._task is not None and self._console.is_terminal
        if shown:
            self._bar.stop()
        try:
            yield
        finally:
            if shown and self._task is not None:
                self._bar.start()
