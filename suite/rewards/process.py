"""Rewards in a process of their own, so that one that hangs or crashes cannot take the controller with it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from suite.common import debugger
from suite.common.errors import ConfigError, RunError
from suite.rewards.plugins import Keywords, Result, call_reward, load_reward


class RewardProcess:
    """Each request and each answer is a line of JSON. The first answer says whether the functions loaded."""

    def __init__(self, specs: list[str]) -> None:
        ours, theirs = socket.socketpair()
        self._specs, self._file = specs, ours.makefile("rw", encoding="utf-8")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *specs],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        ours.close()
        theirs.close()

    def await_loading(self) -> None:
        self._exchange(None, ", ".join(self._specs))

    def call(self, spec: str, keywords: Keywords, sources: list[str], options: dict[str, Any]) -> Result:
        values, logged = self._exchange([spec, keywords, sources, options], spec)
        return values, logged

    def close(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _exchange(self, request: Any, name: str) -> Any:
        line = ""
        with contextlib.suppress(OSError):  # it has died, which is reported below
            if request:
                print(json.dumps(request), file=self._file, flush=True)
            line = self._file.readline()
        if not line:
            raise RunError(f"the process of the reward {name} died with status {self._process.wait()}.")
        kind, content = json.loads(line)
        if kind == "prompt":
            return self._exchange([debugger.converse(content)], name)
        if kind != "ok":
            raise ConfigError(content) if kind == ConfigError.__name__ else RunError(content)
        return content


def _serve(descriptor: int, specs: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm's warning; the controller still has a step to finish
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    file = socket.socket(fileno=descriptor).makefile("rw", encoding="utf-8")
    os.set_inheritable(descriptor, False)

    def answer(kind: str, content: Any) -> None:
        sys.stdout.flush()
        print(json.dumps([kind, content]), file=file, flush=True)

    def ask(text: str) -> str:
        answer("prompt", text)
        return json.loads(file.readline())[0]

    debugger.install("reward", ask)
    try:
        answer("ok", len([load_reward(spec) for spec in specs]))
        for line in iter(file.readline, ""):
            answer("ok", call_reward(*json.loads(line)))
    except (ConfigError, RunError) as error:
        answer(type(error).__name__, str(error))


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2:])
