"""An ordered map over child processes that are started only once the work proves long.

multiprocessing would either fork a process that has threads, or import the caller's `__main__` again, and loky's
workers outlive a parent that is killed. These children are new interpreters, and end when their connection closes.
"""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from suite.common.errors import ConfigError, RunError

T = TypeVar("T")
R = TypeVar("R")

SECONDS_ALONE = 4.0  # about what a child needs to import transformers


def ordered_map(function: Callable[[T], R], items: Iterable[T], processes: int) -> Generator[R, None, None]:
    """Close the generator to end the children early."""
    remaining = iter(items)
    deadline = time.monotonic() + SECONDS_ALONE
    for item in remaining:
        if processes > 1 and time.monotonic() >= deadline:
            yield from _in_children(function, chain([item], remaining), processes)
            return
        yield function(item)


def _in_children(function: Callable[[T], R], items: Iterator[T], processes: int) -> Iterator[R]:
    """Each child holds one item at a time, so memory is bounded and no two full pipes can deadlock."""
    first = list(islice(items, processes))
    with ExitStack() as stack:
        busy = deque(stack.enter_context(closing(_Child())) for _ in first)
        for child in busy:
            child.send(function)
        for child, item in zip(busy, first, strict=True):
            child.send(item)
        for item in items:
            result = busy[0].receive()
            busy[0].send(item)
            busy.rotate(-1)
            yield result
        for child in busy:
            yield child.receive()


class _Child:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a library prints must not end up in a command's own output
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"},
                process_group=0,  # Ctrl-C is for the parent to handle
            )

    def send(self, value: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead child
            self._connection.send(value)

    def receive(self) -> Any:
        try:
            result = self._connection.recv()
        except (EOFError, OSError):
            problem = f"A tokenising process ended with status {self._process.wait()}"
            raise RunError(f"{problem}. If memory ran out, lower dataset_num_proc.") from None
        if isinstance(result, ConfigError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):  # the parent has gone
        function = parent.recv()
        while True:
            try:
                parent.send(function(parent.recv()))
            except ConfigError as error:
                parent.send(error)
