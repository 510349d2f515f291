"""Checking this machine or allocation: the versions, the devices, and the groups within and between pools."""

import collections
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launchers.slurm import cluster
from launchers.submit.run import choose_launcher
from suite.checkpoint.run_folder import versions
from suite.common.errors import RunError
from suite.config.config import Config
from suite.config.document import Document
from suite.config.load import from_document
from suite.config.placement import ROLES
from suite.config.site import find_site, lay_under
from suite.rpc.messages import Measure, Measured
from suite.rpc.startup import Startup
from suite.rpc.workers import Workers

_LINKS = {"weights": "train to rollout (weights)", "teacher": "teacher to train (hidden states)"}


def examine(config: Config) -> Iterator[str]:
    yield f"Python {platform.python_version()}, " + ", ".join(map(" ".join, versions().items()))
    try:
        slurm = cluster.ask("sbatch", "--version").strip()
    except RunError as error:
        slurm = f"Slurm cannot be used ({str(error).splitlines()[0]})"
    job_id = os.environ.get("SLURM_JOB_ID")
    yield f"{slurm}; " + (f"in job {job_id}" if job_id else "outside any job, so only this machine is checked")
    logs = Path(tempfile.mkdtemp(prefix="hetsuite-doctor-", dir="."))  # where all nodes see it; kept after a failure
    with Workers(config.pools, choose_launcher(config), logs.resolve()) as workers:
        startup = Startup(config, workers)
        size = 256 << 20 if startup.join() else 16 << 20
        found: list[Measured] = workers.call(workers.all, Measure(size), config.runtime.stall_timeout, "stall_timeout")
    shutil.rmtree(logs, ignore_errors=True)

    rates = collections.defaultdict(list)
    for pool in config.pools:
        own = [index for index, worker in enumerate(workers.all) if worker.pool is pool]
        devices = collections.Counter(found[index].device for index in own)
        nodes = dict.fromkeys(workers.all[index].hello.result().node for index in own)
        libraries = ", ".join(map(" ".join, startup.versions[own[0]].items()))
        counted = ", ".join(f"{count} x {name}" for name, count in devices.items())
        yield f"{'+'.join(pool.roles)}: {counted} on {', '.join(nodes)}; {libraries}"
        for group, rate in (item for index in own for item in found[index].rates.items()):
            rates[_LINKS.get(group, f"all-reduce within {pool.name}")].append(rate)
    for group, each in rates.items():
        yield f"{group}: {min(each) / 1e9:.2f} GB/s"
    yield "All groups formed and passed a test tensor."


def config_for_hardware(site: str | None) -> Config:
    """A pool per component of the job; in a plain job or on this machine, two pools that share its devices."""
    if job_id := os.environ.get("SLURM_JOB_ID"):
        shapes = [(len(nodes), min(node.gpus for node in nodes)) for nodes in cluster.job_components(job_id)]
    else:
        from suite.device.device import visible_gpus

        shapes = [(1, visible_gpus())]
    values: dict[str, Any] = {} if all(gpus for _, gpus in shapes) else {"device": "cpu"}
    if len(shapes) == 1 and (gpus := shapes[0][1] or 2) > 1:
        shapes = [(shapes[0][0], gpus - gpus // 2), (shapes[0][0], gpus // 2)]
    values |= {
        role: {"nnodes": nodes, "gpus": nodes * max(1, gpus)}
        for role, (nodes, gpus) in zip(ROLES, shapes, strict=False)
    }
    values |= {"model": "none/none", "dataset": "none/none", "output_dir": ".", "train_iters": 1}  # never read
    if len(shapes) > 2:
        values |= {"recipe": "gkd", "teacher_model": "none/none"}
    elif len(shapes) == 2:
        values |= {"recipe": "grpo", "reward_funcs": ["format"]}
    document = Document("doctor", values)
    if profile := find_site(site):
        lay_under(document, profile)
    return from_document(document)
