"""Running the controller in the foreground: in the current Slurm allocation if there is one, else on this machine."""

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from suite.common.errors import FULL_DISK, ConfigError, RunError, Stopped

if TYPE_CHECKING:
    from suite.config.config import Config
    from suite.controller.control import Control
    from suite.rpc.launcher import Launcher

_LAST_LINES, _LONGEST_LINE = 8, 1000  # of an error, in status.json


def run(
    config: "Config", launcher: "Launcher | None" = None, submit_successor: Callable[[], str] | None = None
) -> Path:
    """Return the last checkpoint, or the output of `eval` or `generate`."""
    from launchers.start.environment import exported
    from launchers.submit.allocation import JobControl
    from launchers.submit.chain import check_completed
    from launchers.submit.folder_watch import FolderWatch
    from launchers.submit.run_lock import RunLock
    from launchers.submit.spare_jobs import cancel_waiting
    from launchers.submit.status_writer import StatusWriter
    from suite.config.placement import shared_variables
    from suite.controller.control import CANCELLED, Control

    job_id = os.environ.get("SLURM_JOB_ID")
    control = JobControl(job_id, config.pools[0].slurm.requeue, submit_successor) if job_id else Control()
    warnings = [signal.SIGUSR2, signal.SIGTERM] if job_id else [signal.SIGUSR2]
    with interruptible(), handling(warnings, control.signalled), exported(shared_variables(config.pools)):
        occupancy = RunLock(config, job_id)
        control.progress["fruitless"] = occupancy.fruitless
        with FolderWatch(config.run.output_dir, control):
            try:
                with StatusWriter(config.run.output_dir, occupancy, control):
                    check_completed(occupancy.awaited)
                    result = _control(config, launcher, control)
            except BaseException as error:
                message = _log(config, error)
                state = "cancelled" if control.reason == CANCELLED else _state_after(error)
                if state == "stopped" and control.carry_on(lambda: occupancy.end("requeued", message)):
                    state = "requeued"
                occupancy.update(control.progress)
                occupancy.end(state, message)
                if state != "requeued":
                    cancel_waiting(config.run.output_dir)
                raise
            occupancy.end("completed", "")
            cancel_waiting(config.run.output_dir)
    return result


def _control(config: "Config", launcher: "Launcher | None", control: "Control") -> Path:
    from suite.checkpoint.earlier_runs import resolved
    from suite.controller import inference, training

    config = resolved(config)
    launcher = launcher or choose_launcher(config)
    if config.inference:
        return inference.infer(config, config.inference, launcher, control)
    return training.train(config, launcher, control)


def choose_launcher(config: "Config") -> "Launcher":
    from launchers.start.local import LocalLauncher
    from launchers.start.srun import SrunLauncher

    if job_id := os.environ.get("SLURM_JOB_ID"):
        return SrunLauncher(config, job_id)
    return LocalLauncher(config.pools, at_once=bool(getattr(config.sampling, "max_lag", 0)))


def _state_after(error: BaseException) -> str:
    kinds = {Stopped: "stopped", ConfigError: "refused", Exception: "failed"}
    return next((state for kind, state in kinds.items() if isinstance(error, kind)), "interrupted")


def _log(config: "Config", error: BaseException) -> str:
    """Return it in short. The cause is on its first line, or at the end of a traceback."""
    from suite.telemetry.display import Display

    text = _explain(error)
    with contextlib.suppress(OSError):
        Display(config.run.output_dir / "logs" / "controller.log").record(f"{type(error).__name__}: {text}")
    lines = [line[:_LONGEST_LINE] for line in text.splitlines()]
    return "\n".join(lines if len(lines) <= _LAST_LINES + 2 else [lines[0], "...", *lines[-_LAST_LINES:]])


def _explain(error: BaseException) -> str:
    from suite.common.secrets import redact
    from suite.telemetry.display import printable

    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return printable(redact(str(error))) + f". {FULL_DISK}" * full


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP act like Ctrl-C, and a second signal cannot break into the cleaning up."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)

    def interrupt(_: int) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    def again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception in a `__del__`, which the signal may happen to meet."""
        if unraisable.exc_type is not KeyboardInterrupt:
            return report(unraisable)
        signal.signal(signal.SIGINT, lambda number, _: interrupt(number))
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()

    report, sys.unraisablehook = sys.unraisablehook, again
    try:
        with handling(numbers, interrupt):
            yield
    finally:
        sys.unraisablehook = report


@contextlib.contextmanager
def handling(numbers: list[signal.Signals], handle: Callable[[int], None]) -> Iterator[None]:
    allowed = numbers if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in allowed}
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
        print("Error: " * (not isinstance(error, Stopped)) + _explain(error), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
