"""This user's folders for caches."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path


def user_cache() -> Path:
    """Usually on a shared file system, so that what a login node prepares serves a job's nodes."""
    if folder := os.environ.get("HETSUITE_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetsuite"


def in_queued_job() -> bool:
    """Such a job reads what `submit` has put in the caches, and fetches nothing."""
    return "HETSUITE_MODULES" in os.environ


def node_cache() -> Path:
    """On this node, for compilers' caches: they race on shared file systems.

    It is private, since workers run the code in it. If another user has taken the usual name, a new folder serves.
    """
    folder = Path(tempfile.gettempdir()) / f"hetsuite-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
    folder.chmod(0o700)
    return folder
