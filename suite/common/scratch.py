"""This user's folder on the node, for compilers' caches: they race on shared file systems."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path


def node_cache() -> Path:
    """Private, since workers run the code in it. If another user has taken the usual name, a new folder serves."""
    folder = Path(tempfile.gettempdir()) / f"hetsuite-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
    folder.chmod(0o700)
    return folder
