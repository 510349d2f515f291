"""The user's tools in a process of their own, so that one that hangs or crashes costs only its call."""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TextIO

from suite.common import debugger
from suite.common.errors import ConfigError, RunError
from suite.environments.plugins import BadArgumentsError, Environments, Tool

# `fatal` is a fault that no message to the model can mend.
Outcome = Literal["ok", "raised", "malformed", "timeout", "fatal"]
_LOADING_SECONDS = 300
_GRACE_SECONDS = 5


class ToolProcess:
    """Each request and each answer is a line of JSON. It starts when it is first needed, and again after it died."""

    def __init__(self, tools: tuple[str, ...], environment: str | None, timeout: float) -> None:
        self._arguments, self._timeout = json.dumps([tools, environment, timeout]), timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False

    def ask(self, verb: str, *arguments: Any) -> tuple[Outcome, Any]:
        if self._process is None:
            self._start()
        return self._exchange([verb, *arguments], self._timeout + _GRACE_SECONDS)

    def close(self) -> None:
        """From any thread. A call that is under way ends at once."""
        self._closed = True
        self._kill()

    def _start(self, again: bool = True) -> None:
        with self._lock:
            if self._closed:
                raise RunError("the tools have been stopped.")
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), self._arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._file = self._socket.makefile("rb")
        outcome, problem = self._exchange(None, _LOADING_SECONDS)
        if outcome != "ok":
            self._kill()
            if outcome == "raised" and again:  # Slurm's warning ends a process that has no handler yet
                return self._start(again=False)
            raise ConfigError(problem if outcome == "fatal" else f"Loading `tools` or `environment` failed: {problem}.")

    def _exchange(self, request: Any, seconds: float) -> tuple[Outcome, Any]:
        try:
            self._socket.settimeout(seconds)
            if request:
                self._socket.sendall(json.dumps(request).encode() + b"\n")
            if (line := self._file.readline()).endswith(b"\n"):
                outcome, content = json.loads(line)
                if outcome == "prompt":
                    return self._exchange([debugger.converse(content)], seconds)
                return outcome, content
        except TimeoutError:
            self._kill()
            return "timeout", _late(self._timeout if request else seconds)
        except OSError:
            pass
        return "raised", f"its process died with status {self._kill()}"

    def _kill(self) -> int | None:
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            return process.wait()


class _Overdue(BaseException):
    """Not an Exception, which the tool might catch."""


def _interrupt(*_: object) -> NoReturn:
    raise _Overdue


def _set_deadline(seconds: float) -> None:
    """0 clears it. The alarm interrupts Python and system calls. What resists is killed by the controller, or by
    faulthandler's watchdog if the controller has gone."""
    signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    if seconds:
        faulthandler.dump_traceback_later(seconds + 2 * _GRACE_SECONDS, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _late(seconds: float) -> str:
    return f"there was no answer within {seconds:g} s"


def _serve(file: TextIO, specs: list[str], environment: str | None, timeout: float) -> None:
    def answer(outcome: Outcome | Literal["prompt"], content: Any) -> None:
        sys.stdout.flush()
        # Text that is not Unicode could be neither tokenised nor logged.
        print(
            json.dumps([outcome, content], ensure_ascii=False).encode(errors="replace").decode(), file=file, flush=True
        )

    def ask(text: str) -> str:
        timed = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        _set_deadline(0)
        answer("prompt", text)
        (line,) = json.loads(file.readline())
        _set_deadline(timeout * timed)
        return line

    # Slurm's warning; the controller still has a step to finish. A tool's own children would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    debugger.install("tool", ask)
    try:
        tools = {tool.name: tool for tool in map(Tool, specs)}
        verbs: dict[str, Callable[..., Any]] = {
            "describe": lambda: [tool.schema for tool in tools.values()],
            "call": lambda name, arguments: tools[name](arguments),
        }
        if environment:
            episodes = Environments(environment)
            verbs |= {"reset": episodes.reset, "step": episodes.step, "close": episodes.close}
    except ConfigError as error:
        return answer("fatal", str(error))
    answer("ok", None)
    for verb, *arguments in map(json.loads, iter(file.readline, "")):
        answer(*_attempt(verbs[verb], arguments, timeout))


def _attempt(function: Callable[..., Any], arguments: list[Any], timeout: float) -> tuple[Outcome, Any]:
    try:
        try:
            _set_deadline(timeout)
            return "ok", function(*arguments)
        finally:
            _set_deadline(0)
    except _Overdue:
        return "timeout", _late(timeout)
    except BadArgumentsError as error:
        return "malformed", str(error)
    except RunError as error:
        return "fatal", str(error)
    except BaseException as error:
        return "raised", f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with contextlib.suppress(ConnectionError):  # the controller has gone
        _serve(socket.socket(fileno=int(sys.argv[1])).makefile("rw", encoding="utf-8"), *json.loads(sys.argv[2]))
    os.killpg(0, signal.SIGKILL)  # with whatever the tools have started
