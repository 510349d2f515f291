"""What the user watches: a progress bar on a terminal, plain lines elsewhere, and the same lines in a log."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from suite.telemetry.journal import Row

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


def summary(row: Row, prefix: str = "") -> str:
    return "  ".join(f"{name} {row[prefix + name]:.4g}" for name in _HEADLINE if row.get(prefix + name) is not None)


class Display:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("step {task.completed}/{task.total}"), BarColumn(20), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns, console=self._console, disable=not self._console.is_terminal, refresh_per_second=1
        )
        self._task: TaskID | None = None
        self._pace = 0.0  # seconds per step, smoothed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_steps()

    def say(self, text: str) -> None:
        self.record(text)
        self._console.print(printable(text))

    def record(self, text: str) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%F %T')} {printable(text)}\n")

    def begin_steps(self, done: int, total: int) -> None:
        self._task, self._total = self._bar.add_task("", total=total, completed=done), total
        self._bar.start()

    def step(self, row: Row, logged: bool) -> None:
        assert self._task is not None
        self._pace += (row["step_time"] - self._pace) * (0.3 if self._pace else 1)
        left = f"{timedelta(seconds=round(self._pace * (self._total - row['step'])))} left"
        headline = "reward" if row.get("reward") is not None else "loss"
        self._bar.update(self._task, completed=row["step"], description=f"{summary({headline: row[headline]})}  {left}")
        if logged:
            line = f"step {row['step']}/{self._total}  {summary(row)}  {row['step_time']:.1f} s  {left}"
            self.record(line) if self._console.is_terminal else self.say(line)

    def end_steps(self) -> None:
        if self._task is not None and self._console.is_terminal:
            self._bar.stop()
        self._task = None
