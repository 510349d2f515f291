"""Processes that stay alive and take turns, so that a machine's changing speed affects them alike."""

import contextlib
import functools
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

HERE = Path(__file__).resolve().parent
_LINE = "BENCH_LINE"


@functools.cache
def _line() -> Any:
    return socket.socket(fileno=int(os.environ.pop(_LINE))).makefile("rw")


def wait_for_turn(**report: Any) -> None:
    """In a side: report on the last turn, and block until the next. After the last, act as on Ctrl-C."""
    print(json.dumps(report), file=_line(), flush=True)
    if not _line().readline():
        raise KeyboardInterrupt


@dataclass(frozen=True)
class Turn:
    number: int
    seconds: float
    cpu_seconds: float  # of all the side's processes
    report: dict[str, Any]


class Side:
    """A script of this folder, which gets `settings` as JSON. `peak` is the PSS of all its processes, in bytes."""

    def __init__(self, script: str, settings: dict[str, Any]) -> None:
        self.name, self.peak = settings.get("kind", script.removeprefix("with_").removesuffix(".py")), 0
        self._command, self._number = [sys.executable, str(HERE / script), json.dumps(settings)], -1

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile("w+"))
            self._socket, theirs = socket.socketpair()
            started = time.perf_counter()
            with theirs:
                self._process = subprocess.Popen(
                    self._command,
                    env=os.environ | {_LINE: str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                )
            stack.callback(self._process.wait)
            stack.enter_context(self._socket)
            self._lines = stack.enter_context(self._socket.makefile("rw"))
            self.start = self._finish(started, 0, watch=False)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def take_turn(self, watch: bool) -> Turn:
        """Memory is read after each turn. To `watch` it meanwhile takes CPU time, so timed turns go without."""
        used, started = self._cpu_seconds(), time.perf_counter()
        print(file=self._lines, flush=True)
        return self._finish(started, used, watch)

    def _finish(self, started: float, used: float, watch: bool) -> Turn:
        while watch and not select.select([self._socket], [], [], 0.3)[0]:
            self._read_memory()
        line, seconds = self._lines.readline(), time.perf_counter() - started
        if not line:
            self._process.wait()
            self._log.seek(0)
            sys.exit(f"{self._log.read()}\n{self.name} ended early.")
        turn = Turn(self._number, seconds, self._cpu_seconds() - used, json.loads(line))
        self._number += 1
        self._read_memory()
        return turn

    def _each(self, measure: Any) -> float:
        total, leader = 0, psutil.Process(self._process.pid)
        for process in (leader, *leader.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def _cpu_seconds(self) -> float:
        return self._each(lambda process: sum(process.cpu_times()[:2]))

    def _read_memory(self) -> None:
        self.peak = max(self.peak, self._each(lambda process: process.memory_full_info().pss))


def alternate(title: str, sides: Sequence[Side], rounds: int, watched: int) -> list[list[Turn]]:
    """Each side's turns. The order is reversed from round to round. Memory is watched in the first `watched`."""
    turns: dict[Side, list[Turn]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            turns[side].append(turn := side.take_turn(watch=number < watched))
            report = ", ".join(f"{key} {value:.5g}" for key, value in turn.report.items() if value is not None)
            used = f"{turn.seconds:.2f} s, {turn.cpu_seconds:.2f} CPU s, {side.peak / 2**30:.2f} GiB"
            print(f"  {title}, round {number + 1}, {side.name}: {used}; {report}", file=sys.stderr)
    return list(turns.values())
