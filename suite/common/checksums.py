"""The checksums of a checkpoint's files."""

import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from suite.common import heartbeat

_BLOCK_BYTES = 8 << 20
_READERS = 8


@dataclass(frozen=True)
class Checksum:
    size: int
    crc32: str  # in hexadecimal


def checksum(path: Path, cancelled: threading.Event | None = None) -> Checksum:
    """Once `cancelled` is set it returns early, with a value of no use."""
    crc = 0
    with path.open("rb") as file:
        while not (cancelled and cancelled.is_set()) and (block := file.read(_BLOCK_BYTES)):
            heartbeat.beat()
            crc = zlib.crc32(block, crc)
        return Checksum(file.tell(), f"{crc:08x}")


def checksums(folder: Path, paths: Iterable[Path], cancelled: threading.Event | None = None) -> dict[str, Checksum]:
    """By their names within `folder`."""
    with ThreadPoolExecutor(_READERS, "checksum") as pool:
        started = {str(path.relative_to(folder)): pool.submit(checksum, path, cancelled) for path in paths}
    return {name: future.result() for name, future in started.items()}
