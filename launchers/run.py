"""Running the controller in the foreground: in the current Slurm allocation if there is one, else on this machine."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from suite.errors import ConfigError, RunError

if TYPE_CHECKING:
    from suite.config.config import Config


def run(config: "Config") -> Path:
    """Return the last checkpoint."""
    from launchers.local import LocalLauncher
    from launchers.srun import SrunLauncher
    from suite import controller, run_folder
    from suite.telemetry.display import Display

    job_id = os.environ.get("SLURM_JOB_ID")
    with run_folder.occupy(config, job_id), interruptible():
        try:
            return controller.train(config, SrunLauncher(config, job_id) if job_id else LocalLauncher(config.pools))
        except BaseException as error:
            with contextlib.suppress(OSError):
                Display(run_folder.make_folder(config) / "controller.log").record(f"{type(error).__name__}: {error}")
            raise


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP act like Ctrl-C, and a second signal cannot break into the cleaning up."""
    numbers = (
        [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if threading.current_thread() is threading.main_thread() else []
    )
    if signal.SIGHUP in numbers and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # nohup

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def exit_on_errors() -> Iterator[None]:
    """Turn the failures that are not faults of the suite into a message and an exit status."""
    try:
        yield
    except (ConfigError, RunError, OSError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        from suite.telemetry.display import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
