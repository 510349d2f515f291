"""An ordered map over child processes that are started only once the work proves long.

multiprocessing would either fork a process that has threads, or import the caller's `__main__` again.
These children are new interpreters on pipes, and end when their pipe closes, however the parent ends.
"""

import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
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
        busy: deque[_Child] = deque()
        for _ in first:
            busy.append(_Child())
            stack.callback(busy[-1].end)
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
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            process_group=0,  # Ctrl-C is for the parent to handle
        )

    def send(self, value: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` reports a dead child
            pickle.dump(value, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        try:
            result = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            problem = f"A tokenising process ended with status {self._process.wait()}"
            raise RunError(f"{problem}. If memory ran out, lower dataset_num_proc.") from None
        if isinstance(result, ConfigError):
            raise result
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with suppress(BrokenPipeError):
            self._process.stdin.close()


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a library prints must not end up among the results
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent has gone
        function = pickle.load(sys.stdin.buffer)
        while True:
            try:
                result = function(pickle.load(sys.stdin.buffer))
            except ConfigError as error:
                result = error
            unsent = memoryview(pickle.dumps(result))
            while unsent:
                unsent = unsent[results.write(unsent) :]


if __name__ == "__main__":
    _serve()
