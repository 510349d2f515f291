"""Queueing the controller through submitit, which has no heterogeneous jobs of its own."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from launchers.slurm import cluster
from launchers.slurm.checks import check_request
from launchers.slurm.job import batch_script, components, inherited_keys, sized_pools
from launchers.submit import chain, run
from launchers.submit.freeze import frozen, thaw
from launchers.submit.run_lock import check_free, record_queued
from suite.checkpoint.earlier_runs import with_future_template
from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError
from suite.config.config import Config

_DEVICES = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"


class HeterogeneousExecutor(submitit.SlurmExecutor):
    """The job's one task is its batch step, the controller. That starts the workers with srun."""

    def __init__(self, config: Config, options: Sequence[str], predecessor: str | None) -> None:
        super().__init__(config.run.output_dir / "slurm")
        self._config, self._options, self._predecessor = config, options, predecessor
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o700)  # the pickle and the script hold the user's `setup` and options

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return batch_script(self._config, components(self._config, ask_cluster=True), command, self._options)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        waiting = [f"--dependency=afterany:{self._predecessor}"] if self._predecessor else []
        return ["sbatch", *waiting, str(submission_file_path)]


def submit(config: Config, after: Sequence[Path] = ()) -> str:
    """Return the job's id. The job gets the config as it is now, and starts when the runs `after` have completed."""
    return queue(prepared(config, after), after)


def prepared(config: Config, after: Sequence[Path] = ()) -> Config:
    """Refuse what cannot work, fill the caches, and settle each pool's nodes."""
    from suite.controller.inference import check_inference
    from suite.controller.training import check_inputs

    if not shutil.which("sbatch"):
        raise ConfigError("sbatch is not installed here. Submit from a login node, or use `hetsuite run`.")
    job = components(config, ask_cluster=True)
    check_request(config, job)
    batch_script(config, job, "")  # refuses a path that Slurm would misread
    config = config.model_copy(update={"pools": tuple(pool for pool, _ in sized_pools(config, job))})
    chain.awaited_jobs(config, after)
    check_free(config)
    trial = with_future_template(config)
    pinned = check_inference(trial, config.inference) if config.inference else check_inputs(trial)
    return config.model_copy(update={"commits": pinned.commits})


def queue(config: Config, after: Sequence[Path] = ()) -> str:
    """For a config that is `prepared`."""
    with frozen(config) as text, _without_inherited_job(config):
        awaited = chain.awaited_jobs(config, after)  # again, since the checks may have taken long
        job_id = _sbatch(config, text, chain.dependency_options(awaited))
    try:
        record_queued(config, job_id, awaited)
    except ConfigError:  # another run took the folder while the data was read
        cluster.ask("scancel", job_id)
        raise
    chain.catch_up(awaited)
    return job_id


def _sbatch(config: Config, text: str, options: Sequence[str] = (), predecessor: str | None = None) -> str:
    try:
        return HeterogeneousExecutor(config, options, predecessor).submit(_batch_step, text).job_id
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
            successor = _sbatch(config, text, predecessor=job_id)
        chain.hand_over(job_id, successor)
        return successor

    with run.exit_on_errors():
        config = thaw(text)
        try:
            run.run(config, submit_successor=submit_successor)
        finally:
            if read_status(config.run.output_dir).items() >= {"state": "cancelled", "job_id": job_id}.items():
                cluster.ask("scancel", job_id)  # by its exit status alone, Slurm would call it FAILED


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
