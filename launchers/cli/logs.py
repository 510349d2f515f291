"""Showing a run's logs."""

import contextlib
import re
import time
from pathlib import Path

from launchers.cli.status import open_status
from launchers.slurm.job_state import Pace
from launchers.submit.run_lock import current_job, is_alive
from suite.checkpoint.run_folder import ACTIVE, read_status
from suite.common.errors import ConfigError
from suite.telemetry.display import printable

_LINE_BYTES = 1000  # assumed at most, when only the last lines are wanted


class Tail:
    def __init__(self, path: Path, last: int | None = None) -> None:
        self._path, self._last, self._place = path, last, 0

    def read(self) -> list[str]:
        """The whole lines that are new."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            last, self._last = self._last, None
            if last is not None:
                self._place = max(0, self._path.stat().st_size - (last + 1) * _LINE_BYTES)
            file.seek(self._place)
            *lines, _ = file.read().split(b"\n")
            self._place += sum(len(line) + 1 for line in lines)
            shown = lines if last is None else lines[max(0, len(lines) - last) :]
            return [printable(line.decode(errors="replace").expandtabs()) for line in shown]
        return []


def show_logs(run: Path, role: str, rank: int | None, lines: int | None, follow: bool) -> None:
    """With `follow`, until the run ends."""
    open_status(run)
    tails: dict[Path, Tail] = {}
    alive = follow
    pace = Pace()
    while True:
        status = read_status(run)
        if follow and (status.get("state") not in ACTIVE or not current_job(status) or pace.is_due()):
            alive = is_alive(run, status)
        paths = _files(run, role, rank)
        if not (paths or alive):
            which = role if rank is None else f"{role} rank {rank}"
            raise ConfigError(f"{run / 'logs'} has no log of {which}. `hetsuite status` lists the run's workers.")
        for path in paths:
            for line in tails.setdefault(path, Tail(path, lines)).read():
                print(f"{path.stem}: {line}" if len(paths) > 1 else line, flush=True)
        if not alive:
            return
        time.sleep(0.5)


def _files(run: Path, role: str, rank: int | None) -> list[Path]:
    if role == "controller":
        return [run / "logs" / "controller.log"]
    pools = read_status(run).get("pools", {})
    pool = next((name for name in pools if role in pools[name]["roles"]), role)
    pattern = re.escape(pool) + (r"-(\d+|start)" if rank is None else f"-{rank}")
    paths = (path for path in (run / "logs").glob("*.log") if re.fullmatch(pattern, path.stem) and path.stat().st_size)
    return sorted(paths, key=lambda path: (len(path.name), path.name))
