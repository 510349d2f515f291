"""Private Slurm clusters from slurm/test-cluster. Any number can run side by side."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import until

SCRIPT = Path(__file__).parents[2] / "slurm" / "test-cluster"


@contextlib.contextmanager
def private_cluster(*lines):
    """Slurm's commands reach it inside the block. Each line is added to slurm.conf, or replaces its key's line."""
    search = os.environ["PATH"] + ":/usr/sbin"
    missing = [name for name in ("slurmctld", "slurmd", "munged") if not shutil.which(name, path=search)]
    if missing or os.geteuid():
        reason = f"the test cluster needs {', '.join(missing) or 'root'}"
        (pytest.fail if os.environ.get("HETSUITE_REQUIRE_SLURM") else pytest.skip)(reason)
    with _ports() as port, tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        settings = {"TEST_CLUSTER_PORT": str(port), "TEST_CLUSTER_EXTRA": "\n".join(lines)}
        subprocess.run([SCRIPT, "up", folder], env=os.environ | settings, check=True, stdout=subprocess.DEVNULL)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        try:
            yield Path(folder)
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)


@contextlib.contextmanager
def _ports():
    """The first of five free ports, below the kernel's own range. Listening on a sixth claims them."""
    for first in range(20000, 28000, 8):
        try:
            claim = socket.create_server(("127.0.0.1", first + 5))
        except OSError:
            continue
        with claim:
            if all(map(_is_free, range(first, first + 5))):
                yield first
                return
    pytest.fail("no free ports for a test cluster")


def _is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_queue_empties():
    until(lambda: not slurm("squeue", "--noheader"), 60)
