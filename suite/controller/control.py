"""What passes between a running controller and the world outside: when to stop, and how the run is doing."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from suite.controller.processes import Processes

CANCELLED, TIME_LIMIT, LOST_NODE = "it was cancelled", "the time limit is near", "a node was lost"


def got(number: int) -> str:
    return f"it got {signal.Signals(number).name}"


class Control:
    """As it stands, for a run that has the machine for good. A Slurm job extends it."""

    def __init__(self) -> None:
        self.reason: str | None = None  # to save and stop, as soon as a resume would be exact
        self.deadline: float | None = None  # on the monotonic clock
        self.trained = False  # whether the present workers have taken a step
        self.processes: Processes | None = None
        self.progress: dict[str, Any] = {}  # for status.json
        self.follow_folder: Callable[[], None] = lambda: None  # before a save, in case the folder was renamed

    def signalled(self, number: int) -> None:
        self.reason = self.reason or got(number)

    def watch(self) -> None:
        """Called often, by a thread of its own."""

    def after_fault(self) -> None:
        """Set `reason` if the workers cannot be started again."""

    def carry_on(self, record: Callable[[], None]) -> bool:
        """After a stop, have the run go on elsewhere if it can. `record` comes before whatever may end this process."""
        return False
