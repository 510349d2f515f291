"""hetsuite's side: `hetsuite run`, held before each step. A turn is one step with its logging."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from turns import wait_for_turn

from launchers.cli import commands
from suite.rpc.messages import Publish
from suite.rpc.workers import Workers
from suite.telemetry.recorder import Recorder


def hold_steps() -> None:
    measured, last = Recorder.step, {}

    @contextlib.contextmanager
    def step(recorder: Recorder, row: dict[str, Any]) -> Iterator[None]:
        wait_for_turn(**last)
        with measured(recorder, row):
            yield
        (idle,) = (value for name, value in row.items() if name.startswith("idle_share/"))
        last.update(loss=row["loss"], length=row.get("completion_length"), busy=(1 - idle) * row["step_time"])
        last.update({name: value for name, value in row.items() if name.startswith("time/")})

    Recorder.step = step


def repeat_publishing() -> None:
    """A turn is then the first step's Publish command."""
    call = Workers.call

    def repeating(workers: Workers, chosen: Any, command: Any, *limit: Any) -> Any:
        while isinstance(command, Publish):
            wait_for_turn()
            call(workers, chosen, command, *limit)
        return call(workers, chosen, command, *limit)

    Workers.call = repeating


def main(config: str, only_publish: bool = False) -> None:
    (repeat_publishing if only_publish else hold_steps)()
    sys.argv[1:] = ["run", config]
    commands.main()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
