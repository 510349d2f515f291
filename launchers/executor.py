"""Queueing the controller through submitit, which has no heterogeneous jobs of its own, and following it."""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator

import submitit
from submitit.core.utils import FailedJobError

from launchers import cluster, run
from launchers.freeze import freeze
from launchers.job import Component, batch_script, components, slurm_log
from launchers.request import check_request
from suite.config.config import Config
from suite.errors import ConfigError, RunError
from suite.run_folder import read_status

_EXIT_STATUS = {"completed": 0, "failed": 1, "refused": 2}
_ENDED = {
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
}


class HeterogeneousExecutor(submitit.SlurmExecutor):
    """The job's one task is its batch step, the controller. That starts the workers with srun."""

    def __init__(self, config: Config, job: list[Component]) -> None:
        super().__init__(config.run.output_dir / "slurm")
        self._config, self._job = config, job

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return batch_script(self._config, self._job, command)


def submit(config: Config) -> str:
    """Return the job's id. The job gets the config as it is now."""
    from suite.controller import check_inputs

    if not shutil.which("sbatch"):
        raise ConfigError("sbatch is not installed here. Submit from a login node, or use `hetsuite run`.")
    job = components(config, ask_cluster=True)
    check_request(config, job)
    batch_script(config, job, "")  # refuses a path that Slurm would misread
    pools = tuple(component.pool.model_copy(update={"nnodes": component.nodes}) for component in job)
    config = config.model_copy(update={"pools": pools})
    check_inputs(config)
    config = freeze(config)
    try:
        with _without_inherited_job(config):
            return HeterogeneousExecutor(config, job).submit(_batch_step, config.model_dump_json()).job_id
    except FailedJobError as error:
        reason = str(error).strip()
        raise ConfigError(
            f"{config.name}: Slurm refused the job. Check the `slurm` keys against `sinfo`.\n{reason}"
        ) from None


def _batch_step(config: str) -> None:
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # submitit logs it; `run` replaces its SIGTERM handler
    with run.exit_on_errors():
        run.run(Config.model_validate_json(config))


@contextlib.contextmanager
def _without_inherited_job(config: Config) -> Iterator[None]:
    """Variables of a surrounding job would reach the new one, and SBATCH_ ones would override its script."""
    kept = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
    for key in ("account", "qos", "partition", "reservation"):
        if not any(getattr(pool.slurm, key) for pool in config.pools):
            kept.add(f"SBATCH_{key.upper()}")
    prefixes = "SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_"
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefixes) and name not in kept}
    try:
        yield
    finally:
        os.environ.update(hidden)


def follow(config: Config, job_id: str) -> int:
    """Copy the job's output to ours until it ends, and return its exit status. An interrupt cancels the job."""
    shown, started = 0, time.monotonic()
    try:
        with run.interruptible():
            while True:
                states = _states(job_id)
                with contextlib.suppress(FileNotFoundError), slurm_log(config, job_id).open("rb") as log:
                    log.seek(shown)
                    shown += len(text := log.read())
                    print(text.decode(errors="replace"), end="", flush=True)
                if _ENDED.issuperset(states):
                    return _exit_status(config, job_id, states)
                time.sleep(min(10, 1 + (time.monotonic() - started) / 60))  # spare a shared slurmctld
    except KeyboardInterrupt:
        cluster.ask("scancel", job_id)
        print(f"Cancelled job {job_id}.", file=sys.stderr)
        raise


def _states(job_id: str) -> list[str]:
    try:
        return cluster.job_states(job_id)
    except RunError:
        return ["UNKNOWN"]  # a busy slurmctld is no reason to stop following


def _exit_status(config: Config, job_id: str, states: list[str]) -> int:
    status = read_status(config)
    if status.get("job_id") == job_id and status["state"] in _EXIT_STATUS:
        return _EXIT_STATUS[status["state"]]
    if states[:1] == ["COMPLETED"]:  # a shared file system may show the file late
        return 0
    print(f"Job {job_id} ended as {', '.join(states) or 'unknown'}. Submit the same config to resume.", file=sys.stderr)
    return 1
