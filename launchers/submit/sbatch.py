"""Queueing a job through submitit, which has no heterogeneous jobs of its own."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from launchers.slurm import cluster
from launchers.slurm.job import batch_script, components, inherited_keys
from suite.common.errors import ConfigError
from suite.config.config import Config

_DEVICES = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"


class HeterogeneousExecutor(submitit.SlurmExecutor):
    """The job's one task is its batch step, the controller. That starts the workers with srun."""

    def __init__(self, config: Config, options: Sequence[str], arguments: Sequence[str]) -> None:
        super().__init__(config.run.output_dir / "slurm")
        self._config, self._options, self._arguments = config, options, arguments
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o700)  # the pickle and the script hold the user's `setup` and options

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return batch_script(self._config, components(self._config, ask_cluster=True), command, self._options)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return ["sbatch", *self._arguments, str(submission_file_path)]


def sbatch(
    config: Config, body: Callable[[str], None], text: str, options: Sequence[str] = (), arguments: Sequence[str] = ()
) -> str:
    """Return the id of a job that calls `body(text)`. `options` go in its script, and `arguments` to the command."""
    try:
        return HeterogeneousExecutor(config, options, arguments).submit(body, text).job_id
    except FailedJobError as error:
        reason = str(error).strip()
        raise ConfigError(
            f"{config.name}: Slurm refused the job. Check the `slurm` keys against `sinfo`.\n{reason}"
        ) from None


@contextlib.contextmanager
def without_inherited_job(config: Config) -> Iterator[None]:
    """Variables of a surrounding job would reach the new one, and SBATCH_ ones would override its script."""
    kept = {f"SBATCH_{key}" for key in inherited_keys(config)}
    prefixes = "SBATCH_", "SUBMITIT_", *(_DEVICES if "SLURM_JOB_ID" in os.environ else ())
    names = {name for name in os.environ if cluster.describes_a_job(name) or name.startswith(prefixes)}
    hidden = {name: os.environ.pop(name) for name in names - kept}
    try:
        yield
    finally:
        os.environ.update(hidden)
