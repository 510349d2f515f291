"""A run whose folder is renamed saves there and stops. Until then, a link under the old name leads to it."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Self

from suite.checkpoint.run_folder import STATUS
from suite.controller.control import Control


class FolderWatch:
    def __init__(self, folder: Path, control: Control) -> None:
        self._folder = folder
        self._control = control
        self._looking = threading.Lock()
        self.moved_to: Path | None = None

    def __enter__(self) -> Self:
        self._descriptor = os.open(self._folder, os.O_RDONLY)
        self._control.follow_folder = self._follow
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        if self.moved_to and self._folder.is_symlink():
            self._folder.unlink()

    def _follow(self) -> None:
        with self._looking, contextlib.suppress(OSError):
            if self._is_ours(self._folder) or not (place := self._find()):
                return
            if self._folder.is_symlink():
                self._folder.unlink()
            elif self._folder.exists() and not (self._folder / STATUS).exists():  # made again by a write just now
                self._folder.rename(place / "logs" / f"stray-{time.strftime('%Y%m%d-%H%M%S')}")
            self._folder.symlink_to(place)
            self.moved_to = place
            self._control.reason = f"its folder was moved to {place}. To go on, name that in `output_dir`"

    def _is_ours(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(path.stat(), os.fstat(self._descriptor))

    def _find(self) -> Path | None:
        """Linux knows the new name only if this machine did the renaming."""
        known = Path(f"/proc/self/fd/{self._descriptor}").resolve()
        if self._is_ours(known):
            return known
        return next(filter(self._is_ours, self._folder.parent.iterdir()), None)
