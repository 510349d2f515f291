"""Writing a checkpoint's files while training goes on, where the host has room for a copy."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from suite.common.checksums import Checksum, checksums
from suite.weights.dealing import SHARD_BYTES
from suite.weights.staging import Staging

_CGROUP_FILES = {  # the root, the limit, and the entry of memory.stat for what cannot be dropped
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


class Writes:
    """One save's work on this rank. Each `afterwards` may hold collectives, so `finish` runs on all ranks at once."""

    def __init__(self, folder: Path, overlap: bool, staging: Staging, room: int) -> None:
        """The last save that used `staging` must be finished. `room` is the host memory that this rank may add."""
        self._folder = folder
        self._overlap = overlap
        self.staging = staging
        staging.clear()
        self._room = room + staging.size
        self._thread = ThreadPoolExecutor(1, "save")
        self._reader = ThreadPoolExecutor(1, "checksum")
        self.files: dict[str, Checksum] = {}
        self._writing: list[Future[None]] = []
        self._reading: list[Future[None]] = []
        self.afterwards: list[Callable[[], None]] = []

    def can_hold(self, size: int) -> bool:
        """Beside the copies so far, and with room for one file's weights to be joined."""
        return self._overlap and self.staging.held + size + min(size, SHARD_BYTES) < self._room

    def make_room(self) -> None:
        """Wait for the writes so far, so that their copies can give way to the next."""
        for each in self._writing:
            each.result()
        self.staging.clear()

    def start(self, write: Callable[[], None]) -> None:
        self._writing.append(self._thread.submit(write))

    def add_checksums(self, folder: Path, pattern: str) -> None:
        """Of the files that the writes so far make. They are read from this node's cache, beside the next writes."""
        writing = list(self._writing)

        def read() -> None:
            for each in writing:
                each.result()
            self.files |= checksums(self._folder, folder.glob(pattern))

        self._reading.append(self._reader.submit(read))

    def written(self, wait: bool) -> bool:
        """Raise what a write has raised."""
        for each in (*self._writing, *self._reading):
            if not (wait or each.done()):
                return False
            each.result()
        return True

    def finish(self) -> None:
        for step in self.afterwards:
            step()
        self.written(wait=True)
        self._thread.shutdown()
        self._reader.shutdown()


def host_room() -> int:
    """Bytes that this process could still take, within the machine and within its job's limit."""
    room, groups = psutil.virtual_memory().available, Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_FILES:
            root, limit, entry = _CGROUP_FILES[controller]
            for folder in (Path(f"{root}{each}") for each in (Path(group), *Path(group).parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # not mounted, or "max"
                    used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    held = int(used[entry]) + int(used.get("total_shmem") or used.get("shmem") or 0)
                    room = min(room, int((folder / limit).read_text()) - held)
    return room
