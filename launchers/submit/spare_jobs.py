"""`hetsuite join`, and the `slurm.spare_*` keys: further jobs that sample for a run."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launchers.slurm import cluster
from launchers.slurm.checks import check_request
from launchers.slurm.job import components, sized_pools
from launchers.start.environment import POOL_VARIABLES, exported
from launchers.submit import joiner
from launchers.submit.run import exit_on_errors
from launchers.submit.run_lock import current_job, is_alive
from launchers.submit.sbatch import sbatch, without_inherited_job
from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError, RunError
from suite.config.config import Config
from suite.config.document import Document, apply_overrides
from suite.config.entries import build, read_entries
from suite.config.placement import Hardware, Pool, build_slurm
from suite.rpc.joining import CONFIG, FOLDER, as_joined, private_folder

_JOB_NAME = "hetsuite-spare"
_JOB_FILE = "job-"  # in the private folder, followed by a spare job's id


def join(run: Path, overrides: Sequence[str]) -> str | None:
    """Return the new job's id. For a run outside Slurm, sample here until it ends instead."""
    if "state" not in (status := read_status(run)):
        raise ConfigError(f"{run} has no status.json, so it is not a run's folder. Give the config's `output_dir`.")
    if not is_alive(run, status):
        raise ConfigError(f"{run} is neither running nor queued, so there is nothing to join. Submit it first.")
    own = _stored_config(run)
    document = Document("join", {})
    apply_overrides(document, overrides)
    config = _spare_config(own, document)
    if own.samples_repeatably:
        problem = "With `max_lag: 0` a run repeats exactly, so further replicas only stand in for lost ones"
        print(f"Note: {problem}. To have them speed it up, set `max_lag`.", file=sys.stderr)
    if job_id := current_job(status):
        return queue_spare(checked(config), after=job_id)
    joiner.serve(config)
    return None


def spare_configs(config: Config) -> list[Config]:
    """Those that the `slurm` keys ask for, if the run can use any."""
    if not config.algorithm.samples or config.samples_repeatably:
        return []
    slurm = config.pool("rollout").slurm
    keys = {key: getattr(slurm, f"spare_{key}") for key in ("partition", "gpu_type", "qos", "account")}
    document = Document(config.name, {"gpus": slurm.spare_gpus, "slurm": keys})
    return [checked(_spare_config(config, document))] * slurm.spare_jobs if slurm.spare_jobs else []


def checked(config: Config) -> Config:
    """With the pool's nodes settled."""
    job = components(config, ask_cluster=True)
    check_request(config, job)
    return config.model_copy(update={"pools": tuple(pool for pool, _ in sized_pools(config, job))})


def queue_spare(config: Config, after: str | None, predecessor: str | None = None) -> str:
    """It starts no sooner than the job `after`."""
    conditions = [f"after:{after}"] * bool(after) + [f"afterany:{predecessor}"] * bool(predecessor)
    options = [f"--dependency={','.join(conditions)}"] if conditions else []
    with exported({POOL_VARIABLES: json.dumps(config.pools[0].slurm.env)}), without_inherited_job(config):
        job_id = sbatch(config, _batch_step, config.model_dump_json(), arguments=options)
    (private_folder(config.run.output_dir) / f"{_JOB_FILE}{job_id}").touch()
    return job_id


def cancel_waiting(run: Path) -> None:
    """Once the run has ended. Those that are running see that for themselves."""
    with contextlib.suppress(OSError, RunError):  # Slurm may have forgotten some
        files = list((run / FOLDER).glob(f"{_JOB_FILE}*"))
        for file in files:
            file.unlink()
        if files:
            ids = [file.name.removeprefix(_JOB_FILE) for file in files]
            cluster.ask("scancel", "--state=PENDING", f"--name={_JOB_NAME}", *ids)


def _stored_config(run: Path) -> Config:
    try:
        config = _from_json((run / FOLDER / CONFIG).read_bytes(), variables={})
    except FileNotFoundError:
        problem = f"{run} takes no further samplers. Either it samples nothing, or it is still starting"
        raise ConfigError(f"{problem}: `hetsuite status` shows its replicas once it has any.") from None
    except PermissionError:
        raise ConfigError(f"only the user who started {run} can read its credential, and join it.") from None
    return config.model_copy(update={"run": config.run.model_copy(update={"output_dir": run.absolute()})})


def _from_json(text: str | bytes, variables: dict[str, str]) -> Config:
    """A stored config has only the names of its variables."""
    fields = json.loads(text)
    for pool in fields["pools"]:
        pool["slurm"]["env"] = variables
    return Config.model_validate_json(json.dumps(fields))


def _spare_config(config: Config, document: Document) -> Config:
    """The document has hardware keys, at its top or in a rollout block. The rest is as in the run's rollout pool."""
    own = config.pool("rollout")
    inherited = own.slurm.model_copy(update={"mem": None, "plugin_cpus": 0, "plugin_partition": None})
    top = read_entries(document, (), document.values)
    block = read_entries(document, *top.pop("rollout")) if "rollout" in top else {}
    changes: dict[str, Any] = {"job_name": _JOB_NAME}
    for layer in (top, block):
        for name, entry in layer.items():
            if name not in (*Hardware.model_fields, "slurm"):
                problem = f"`{'.'.join(entry.key)}` is the run's to set"
                raise document.error(
                    entry.key, f"{problem}. Give only rollout.gpus, rollout.nnodes and rollout.slurm.KEY."
                )
        if "slurm" in layer:
            given = build_slurm(document, read_entries(document, *layer["slurm"]))
            changes |= {key: getattr(given, key) for key in given.model_fields_set}
    hardware = build(document, Hardware, top | block)
    gpus = own.gpus if hardware.gpus is None else hardware.gpus
    if not gpus or gpus % (config.replica_size * (hardware.nnodes or 1)):
        problem = f"`gpus: {gpus}` must be a multiple of the {config.replica_size} of a replica, on each of `nnodes`"
        raise document.error((), f"{problem}. Change it.")
    pool = Pool(roles=("rollout",), gpus=gpus, nnodes=hardware.nnodes, slurm=inherited.model_copy(update=changes))
    return as_joined(config, pool).model_copy(update={"rewards": None})


def _batch_step(text: str) -> None:
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # submitit logs it
    job_id = os.environ["SLURM_JOB_ID"]
    with exit_on_errors():
        config = _from_json(text, json.loads(os.environ.get(POOL_VARIABLES, "{}")))
        joiner.serve(config, job_id, lambda after: queue_spare(config, after, predecessor=job_id))
