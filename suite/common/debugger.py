"""`breakpoint()` in any process of a run, on the controller's terminal. Deadlines wait while it is in use."""

import contextlib
import io
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

_terminal = threading.Lock()
_paused = (0.0, 0.0)  # the seconds spent at earlier prompts, and when the present one appeared
hide_progress: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def clock() -> float:
    """Monotonic seconds, which stand still while a prompt is open."""
    earlier, since = _paused
    return (since or time.monotonic()) - earlier


def converse(text: str) -> str:
    """In the controller: show a debugger's output, and return the user's next line."""
    global _paused
    with _terminal, hide_progress():
        earlier, since = _paused[0], time.monotonic()
        _paused = earlier, since
        try:
            print(text, end="", flush=True)
            if sys.stdin and (line := sys.stdin.readline()):
                return line
            print("continue  # there is no input here: debug with `hetsuite run` in a terminal", flush=True)
            return "continue\n"
        finally:
            _paused = earlier + time.monotonic() - since, 0.0


def install(name: str, ask: Callable[[str], str]) -> None:
    """Make `breakpoint()` talk through `ask`, which leads to `converse`."""

    def stop(*_: object, **__: object) -> None:
        import pdb

        relay = _Relay(ask)
        session = pdb.Pdb(stdin=relay, stdout=relay, nosigint=True, readrc=False)
        session.prompt = f"({name}) "
        session.use_rawinput = False
        session.set_trace(sys._getframe(1))

    sys.breakpointhook = stop


class _Relay(io.StringIO):
    def __init__(self, ask: Callable[[str], str]) -> None:
        super().__init__()
        self._ask = ask

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return self._ask(text)


def main_stack() -> str:
    """Of this process's main thread, from any other."""
    return "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
