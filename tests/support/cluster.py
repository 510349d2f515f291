"""Private Slurm clusters from slurm/test-cluster. Any number can run side by side.

Jobs, and the commands of tests.support.commands, run as a user who is not root. The tests themselves stay root, and so
can act as the cluster's administrator.
"""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import AS_USER, until

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "slurm" / "test-cluster"


@contextlib.contextmanager
def private_cluster(*lines):
    """Slurm's commands reach it inside the block. Each line is added to slurm.conf, or replaces its key's line."""
    search = os.environ["PATH"] + ":/usr/sbin"
    missing = [name for name in ("slurmctld", "slurmd", "munged") if not shutil.which(name, path=search)]
    if missing or os.geteuid():
        reason = f"the test cluster needs {', '.join(missing) or 'root'}"
        (pytest.fail if os.environ.get("HETSUITE_REQUIRE_SLURM") else pytest.skip)(reason)
    with _ports() as port, tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        owned = [os.environ[name] for name in ("HETSUITE_TEST_FILES", "HETSUITE_CACHE")]
        settings = {
            "TEST_CLUSTER_PORT": str(port),
            "TEST_CLUSTER_EXTRA": "\n".join(lines),
            "TEST_CLUSTER_SHARE": ":".join([*_read_by_jobs(), *owned]),
        }
        subprocess.run([SCRIPT, "up", folder], env=os.environ | settings, check=True, stdout=subprocess.DEVNULL)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        if other := os.environ.get("TEST_CLUSTER_SLURM"):
            patch.setenv("PATH", f"{other}/bin", prepend=":")
        patch.setenv("PATH", str(_write_wrappers(Path(folder), owned)), prepend=":")
        patch.setenv(AS_USER, f"{folder}/wrappers/as-user")
        try:
            yield Path(folder)
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)


def _read_by_jobs():
    from huggingface_hub.constants import HF_HUB_CACHE

    named = [os.environ.get(name) for name in ("TEST_CLUSTER_SLURM", "HETSUITE_SAMPLE_DATA")]
    folders = [sys.base_prefix, sys.prefix, ROOT, ROOT.parent / "shared" / "data", HF_HUB_CACHE, *named]
    return [os.path.realpath(folder) for folder in folders if folder and Path(folder).is_dir()]


def _write_wrappers(cluster, owned):
    """`as-user` first gives that user the tests' files. The others take the place of the commands that start jobs."""
    from huggingface_hub.constants import HF_HUB_CACHE

    (wrappers := cluster / "wrappers").mkdir()
    (cache := cluster / "home" / ".cache" / "huggingface").mkdir(parents=True)
    if Path(HF_HUB_CACHE).is_dir():
        (cache / "hub").symlink_to(os.path.realpath(HF_HUB_CACHE))
    chown = shlex.join(["chown", "-hRf", "--from=root", "nobody", *owned, str(cluster / "home")])
    become = shlex.join([str(SCRIPT), "user", str(cluster)])
    scripts = {"as-user": f'[ "$(id -u)" = 0 ] || exec "$@"\n{chown}\nexec {become} "$@"'}
    scripts |= {name: f'exec {wrappers}/as-user {shutil.which(name)} "$@"' for name in ("sbatch", "salloc", "srun")}
    for name, text in scripts.items():
        (wrappers / name).write_text(f"#!/bin/bash\n{text}\n")
        (wrappers / name).chmod(0o755)
    return wrappers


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
