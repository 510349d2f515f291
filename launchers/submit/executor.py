"""Queueing the controller through submitit, which has no heterogeneous jobs of its own."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from launchers.slurm import cluster
from launchers.slurm.checks import check_request
from launchers.slurm.job import batch_script, components, inherited_keys, sized_pools
from launchers.submit import run
from launchers.submit.freeze import frozen, thaw
from launchers.submit.run_lock import check_free, record_queued
from suite.common.errors import ConfigError
from suite.config.config import Config

_DEVICES = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"


class HeterogeneousExecutor(submitit.SlurmExecutor):
    """The job's one task is its batch step, the controller. That starts the workers with srun."""

    def __init__(self, config: Config, after: str | None) -> None:
        super().__init__(config.run.output_dir / "slurm")
        self._config, self._after = config, after

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return batch_script(self._config, components(self._config, ask_cluster=True), command)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return ["sbatch", *([f"--dependency=afterany:{self._after}"] if self._after else []), str(submission_file_path)]


def submit(config: Config) -> str:
    """Return the job's id. The job gets the config as it is now."""
    from suite.controller.training import check_inputs

    if not shutil.which("sbatch"):
        raise ConfigError("sbatch is not installed here. Submit from a login node, or use `hetsuite run`.")
    job = components(config, ask_cluster=True)
    check_request(config, job)
    batch_script(config, job, "")  # refuses a path that Slurm would misread
    config = config.model_copy(update={"pools": tuple(pool for pool, _ in sized_pools(config, job))})
    check_free(config)
    check_inputs(config)
    with frozen(config) as text, _without_inherited_job(config):
        job_id = _queue(config, text)
    try:
        record_queued(config, job_id)
    except ConfigError:  # another run took the folder while the data was read
        cluster.ask("scancel", job_id)
        raise
    return job_id


def _queue(config: Config, text: str, after: str | None = None) -> str:
    try:
        return HeterogeneousExecutor(config, after).submit(_batch_step, text).job_id
    except FailedJobError as error:
        reason = str(error).strip()
        raise ConfigError(
            f"{config.name}: Slurm refused the job. Check the `slurm` keys against `sinfo`.\n{reason}"
        ) from None


def _batch_step(text: str) -> None:
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # submitit logs it
    for number in (signal.SIGUSR2, signal.SIGTERM):  # submitit would requeue without a save; `run` handles them
        signal.signal(number, signal.SIG_IGN)
    job_id = os.environ["SLURM_JOB_ID"]

    def submit_successor() -> str:
        with _without_inherited_job(config):
            return _queue(config, text, after=job_id)

    with run.exit_on_errors():
        config = thaw(text)
        run.run(config, submit_successor=submit_successor)


@contextlib.contextmanager
def _without_inherited_job(config: Config) -> Iterator[None]:
    """Variables of a surrounding job would reach the new one, and SBATCH_ ones would override its script."""
    kept = {f"SBATCH_{key}" for key in inherited_keys(config)}
    prefixes = "SBATCH_", "SUBMITIT_", *(_DEVICES if "SLURM_JOB_ID" in os.environ else ())
    names = {name for name in os.environ if cluster.describes_a_job(name) or name.startswith(prefixes)}
    hidden = {name: os.environ.pop(name) for name in names - kept}
    try:
        yield
    finally:
        os.environ.update(hidden)
