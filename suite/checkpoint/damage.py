"""Whether a checkpoint's files are still those that were saved."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from suite.common.checksums import Checksum, checksums
from suite.common.errors import ConfigError
from suite.models.hub import INDEX
from suite.weights.folder import METHOD_STATE, OPTIMIZER


class Damaged(ConfigError):
    def __init__(self, checkpoint: Path, name: str, problem: str) -> None:
        self.checkpoint = checkpoint
        self.finding = f"{checkpoint / name} {problem}"
        super().__init__(f"{self.finding}. Restore it from a copy, or move that checkpoint away to go on without it.")


def is_state(name: str) -> bool:
    """Whether a run resumes from this file. The others describe the model, and users may have reason to edit them."""
    return name.endswith((".safetensors", INDEX, METHOD_STATE)) or OPTIMIZER in Path(name).parts


def check_sizes(checkpoint: Path, saved: dict[str, Checksum]) -> None:
    """Find the files that are missing or cut, without reading any."""
    for name in filter(is_state, saved):
        try:
            with (checkpoint / name).open("rb") as file:  # a network file system may keep an old size until then
                size = file.seek(0, os.SEEK_END)
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(checkpoint, name, "is missing") from None
        if size != saved[name].size:
            raise Damaged(checkpoint, name, f"has {size} bytes, but {saved[name].size} were saved")


def check_contents(checkpoint: Path, saved: dict[str, Checksum], cancelled: threading.Event | None = None) -> None:
    check_sizes(checkpoint, saved)
    if differing := _differing(checkpoint, saved, filter(is_state, saved), cancelled):
        raise Damaged(checkpoint, differing[0], "does not match its checksum")


def edited_descriptions(checkpoint: Path, saved: dict[str, Checksum]) -> list[str]:
    names = [name for name in saved if not is_state(name)]
    missing = [name for name in names if not (checkpoint / name).is_file()]
    return missing + _differing(checkpoint, saved, (name for name in names if name not in missing))


def _differing(
    checkpoint: Path, saved: dict[str, Checksum], names: Iterable[str], cancelled: threading.Event | None = None
) -> list[str]:
    found = checksums(checkpoint, [checkpoint / name for name in names], cancelled)
    return [name for name in found if found[name] != saved[name]]


class Verification:
    """It reads a checkpoint while the workers start and train. No later checkpoint gets its name before it passes."""

    def __init__(self, checkpoint: Path, saved: dict[str, Checksum]) -> None:
        self._cancelled = threading.Event()
        self._thread = ThreadPoolExecutor(1, "verify")
        self._result = self._thread.submit(check_contents, checkpoint, saved, self._cancelled)

    def passed(self, wait: bool) -> bool:
        """False while it is still reading. It raises Damaged."""
        if not (wait or self._result.done()):
            return False
        self._result.result()
        return True

    def close(self) -> None:
        self._cancelled.set()
        self._thread.shutdown(wait=False)
