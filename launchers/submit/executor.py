"""Checking a run and queueing its controller."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from launchers.slurm import cluster
from launchers.slurm.checks import check_request
from launchers.slurm.job import batch_script, components, sized_pools
from launchers.submit import chain, run, spare_jobs
from launchers.submit.freeze import frozen, thaw
from launchers.submit.run_lock import check_free, record_queued
from launchers.submit.sbatch import sbatch, without_inherited_job
from suite.checkpoint.earlier_runs import with_future_template
from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.rpc.joining import store_config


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
    spare_jobs.spare_configs(config)
    chain.awaited_jobs(config, after)
    check_free(config)
    trial = with_future_template(config)
    pinned = check_inference(trial, config.inference) if config.inference else check_inputs(trial)
    return config.model_copy(update={"commits": pinned.commits})


def queue(config: Config, after: Sequence[Path] = ()) -> str:
    """For a config that is `prepared`."""
    with frozen(config) as text, without_inherited_job(config):
        awaited = chain.awaited_jobs(config, after)  # again, since the checks may have taken long
        job_id = sbatch(config, _batch_step, text, chain.dependency_options(awaited))
    try:
        record_queued(config, job_id, awaited)
    except ConfigError:  # another run took the folder while the data was read
        cluster.ask("scancel", job_id)
        raise
    chain.catch_up(awaited)
    if config.algorithm.samples:
        store_config(config)
    for spare in spare_jobs.spare_configs(config):
        try:
            print(f"Job {spare_jobs.queue_spare(spare, after=job_id)} will sample for it too.", file=sys.stderr)
        except ConfigError as error:
            print(f"Warning: a spare job was not queued. {error}", file=sys.stderr)
    return job_id


def _batch_step(text: str) -> None:
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # submitit logs it
    for number in (signal.SIGUSR2, signal.SIGTERM):  # submitit would requeue without a save; `run` handles them
        signal.signal(number, signal.SIG_IGN)
    job_id = os.environ["SLURM_JOB_ID"]

    def submit_successor() -> str:
        with without_inherited_job(config):
            successor = sbatch(config, _batch_step, text, arguments=[f"--dependency=afterany:{job_id}"])
        chain.hand_over(job_id, successor)
        return successor

    with run.exit_on_errors():
        config = thaw(text)
        try:
            run.run(config, submit_successor=submit_successor)
        finally:
            if read_status(config.run.output_dir).items() >= {"state": "cancelled", "job_id": job_id}.items():
                cluster.ask("scancel", job_id)  # by its exit status alone, Slurm would call it FAILED
