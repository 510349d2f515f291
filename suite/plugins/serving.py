"""The inside of a plug-in's process: it answers one call at a time, in JSON."""

import contextlib
import faulthandler
import json
import os
import pkgutil
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from suite.common import debugger
from suite.common.errors import ConfigError, RunError


class _Overdue(BaseException):
    """Not an Exception, which the user's code might catch."""


def _serve(connection: Connection, name: str) -> None:
    def answer(outcome: str, content: Any) -> None:
        sys.stdout.flush()
        # Text that is not Unicode could be neither tokenised nor logged.
        connection.send_bytes(json.dumps([outcome, content], ensure_ascii=False).encode(errors="replace"))

    def ask(text: str) -> str:
        seconds_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        answer("prompt", text)
        line = json.loads(connection.recv_bytes())
        signal.setitimer(signal.ITIMER_REAL, seconds_left)
        return line

    # Slurm's warning; the controller still has a step to finish. Programs started from here would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    debugger.install(name, ask)
    while True:
        function, arguments, timeout = json.loads(connection.recv_bytes())
        answer(*_attempt(pkgutil.resolve_name(function), arguments, timeout))


def _attempt(function: Callable[..., Any], arguments: list[Any], timeout: float | None) -> tuple[str, Any]:
    """The alarm interrupts Python and system calls, and the process keeps its state."""
    try:
        try:
            if timeout:
                signal.signal(signal.SIGALRM, _interrupt)
                signal.setitimer(signal.ITIMER_REAL, timeout)
            return "ok", function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Overdue:
        return "timeout", None
    except (ConfigError, RunError) as error:
        return "fatal", str(error)
    except BaseException as error:
        return "raised", f"{type(error).__name__}: {error}"


def _interrupt(*_: object) -> NoReturn:
    raise _Overdue


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, OSError):  # the controller has gone
        _serve(Connection(int(sys.argv[1])), sys.argv[2])
    os.killpg(0, signal.SIGKILL)  # with whatever the user's code has started
