"""`hetsuite doctor`: checking this machine or allocation in each pool's own workers, without loading a model."""

import collections
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from launchers.cli.hardware import config_for_hardware
from launchers.slurm import cluster
from launchers.submit.run import choose_launcher
from suite.checkpoint.run_folder import versions
from suite.common.errors import ConfigError, RunError
from suite.common.secrets import redact
from suite.config.config import Config
from suite.config.placement import Pool
from suite.memory.communicators import allowance
from suite.models.architecture import Architecture
from suite.rpc.messages import Check, Checked, Measure, Measured
from suite.rpc.startup import Startup
from suite.rpc.workers import Worker, Workers
from suite.telemetry.display import printable

_LINKS = {"weights": "train to rollout (weights)", "teacher": "teacher to train (hidden states)"}
_NO_GROUPS = Checked("skipped", "the groups did not form")


class Doctor:
    def __init__(self, config: Config, models: Mapping[str, Architecture], with_vllm: Config | None = None) -> None:
        """`with_vllm` is tried if the rollout workers have a usable vLLM, though `config` does not ask for one."""
        self._config, self._models = _linked(config), dict(models)
        self._with_vllm = with_vllm and _linked(with_vllm)
        self._failed: list[str] = []

    @classmethod
    def for_hardware(cls, site: str | None) -> "Doctor":
        return cls(config_for_hardware(site), {}, with_vllm=config_for_hardware(site, use_vllm=True))

    def examine(self) -> None:
        """Print all that can be found out, then raise if anything failed."""
        for line in _surroundings():
            _say(line)
        self._logs = Path(tempfile.mkdtemp(prefix="hetsuite-doctor-", dir=".")).resolve()  # where all nodes see it
        # vLLM gets workers of its own, so that it can fail in any way without taking the other checks with it.
        plain = self._config.model_copy(update={"vllm": None})
        with self._workers(plain) as workers:
            self._check_pools(plain, workers)
            vllm_config = self._vllm_config(workers)
        if vllm_config:
            self._check_vllm(vllm_config)
        if self._failed:
            raise RunError(f"these checks failed: {', '.join(self._failed)}. The workers' logs are in {self._logs}.")
        shutil.rmtree(self._logs, ignore_errors=True)

    def _workers(self, config: Config) -> Workers:
        return Workers(config.pools, choose_launcher(config), self._logs, say=_say)

    def _check_pools(self, config: Config, workers: Workers) -> None:
        startup = Startup(config, workers)
        try:
            on_gpu = startup.join()
        except ConfigError:  # such as too few GPUs: the workers live, and may know why
            for name in ("driver", "compiler"):
                self._show(name, self._ask(workers, workers.all, name))
            for name in ("kernels", "NCCL memory", "vLLM"):
                self._show(name, dict.fromkeys(workers.all, _NO_GROUPS))
            raise
        measure = Measure(256 << 20 if on_gpu else 16 << 20, self._models)
        replies = workers.call(workers.all, measure, config.runtime.stall_timeout, "stall_timeout")
        measured: dict[Worker, Measured] = dict(zip(workers.all, replies, strict=True))
        for line in _devices_and_rates(config, measured, startup.versions):
            _say(line)
        _say("All groups formed and passed a test tensor.")
        for name in ("driver", "compiler", "kernels"):
            self._show(name, self._ask(workers, workers.all, name))
        for pool in config.pools:
            fullest = max(workers.of(pool.name), key=lambda worker: measured[worker].outside_torch_bytes)
            verdict = _judge_nccl(measured[fullest], pool, allowance(config, self._models, pool))
            self._show("NCCL memory", {fullest: verdict})

    def _vllm_config(self, workers: Workers) -> Config | None:
        if self._config.uses_vllm:
            return self._config
        samplers = workers.of("rollout") or workers.of("train")
        found = dict.fromkeys(samplers, Checked("skipped", "the config does not use it"))
        if self._with_vllm:
            found = self._ask(workers, samplers, "vLLM installed")
        if all(each.verdict != "skipped" for each in found.values()):
            return self._with_vllm
        self._show("vLLM", {worker: each for worker, each in found.items() if each.verdict == "skipped"})
        return None

    def _check_vllm(self, config: Config) -> None:
        with self._workers(config) as workers:
            samplers = workers.of("rollout")
            try:
                Startup(config, workers).join()
                found = self._ask(workers, samplers, "vLLM")
            except ConfigError as error:
                found = {samplers[0]: Checked("failed", str(error))}
            except RunError as error:
                fix = "Mend that cause (vLLM's own messages are in the logs), or drop `use_vllm`."
                found = {samplers[0]: Checked("failed", f"{error}\n{fix}")}
            self._show("vLLM", found)

    def _ask(self, workers: Workers, asked: list[Worker], name: str) -> dict[Worker, Checked]:
        replies = workers.call(asked, Check(name), self._config.runtime.startup_timeout, "startup_timeout")
        return dict(zip(asked, replies, strict=True))

    def _show(self, name: str, found: Mapping[Worker, Checked]) -> None:
        """A line for each pool, or several if its workers disagree. A failure names its nodes."""
        alike = collections.defaultdict(list)
        for worker, checked in found.items():
            alike[worker.pool.name, checked.verdict, checked.text].append(worker)
        for (pool, verdict, text), workers in alike.items():
            if verdict == "failed":
                self._failed.append(f"{name} in {pool}")
                _say(f"FAILED  {name} in {pool} on {_nodes(workers)}: {text}")
            else:
                _say(f"{verdict:8}{name} in {pool}: {text}")


def _linked(config: Config) -> Config:
    """With each pool as one job step, and a link from the trainer to the samplers, so that all of it is tried."""
    return config.model_copy(update={"runtime": config.runtime.model_copy(update={"replica_failover": False})})


def _say(text: str) -> None:
    print(printable(redact(text)), flush=True)


def _nodes(workers: list[Worker]) -> str:
    names = (worker.hello.result().node if worker.channel else "an unknown node" for worker in workers)
    return ", ".join(dict.fromkeys(names))


def _libraries(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _surroundings() -> Iterator[str]:
    yield f"Python {platform.python_version()}, {_libraries(versions())}"
    try:
        slurm = cluster.ask("sbatch", "--version").strip()
    except RunError as error:
        slurm = f"Slurm cannot be used ({str(error).splitlines()[0]})"
    job_id = os.environ.get("SLURM_JOB_ID")
    yield f"{slurm}; " + (f"in job {job_id}" if job_id else "outside any job, so only this machine is checked")


def _devices_and_rates(
    config: Config, measured: Mapping[Worker, Measured], versions: Mapping[Worker, dict[str, str]]
) -> Iterator[str]:
    rates = collections.defaultdict(list)
    for pool in config.pools:
        own = [worker for worker in measured if worker.pool is pool]
        devices = collections.Counter(measured[worker].device for worker in own)
        counted = ", ".join(f"{count} x {name}" for name, count in devices.items())
        yield f"{'+'.join(pool.roles)}: {counted} on {_nodes(own)}; {_libraries(versions[own[0]])}"
        for worker in own:
            for group, rate in measured[worker].rates.items():
                rates[_LINKS.get(group, f"all-reduce within {pool.name}")].append(rate)
    for group, each in rates.items():
        yield f"{group}: {min(each) / 1e9:.3g} GB/s"


def _judge_nccl(measured: Measured, pool: Pool, allowed: int) -> Checked:
    if not measured.outside_torch_bytes:
        return Checked("skipped", "these workers use no GPU")
    found = (
        f"NCCL took {measured.nccl_bytes / 2**30:.1f} GiB, and with CUDA's context "
        f"{measured.outside_torch_bytes / 2**30:.1f} GiB; `plan` allows {allowed / 2**30:.1f} GiB"
    )
    if (excess := measured.outside_torch_bytes - allowed) <= 0:
        return Checked("ok", found)
    return Checked(
        "failed",
        f"{found}. See with `nvidia-smi` that no other process uses the GPU. Then give NCCL fewer buffers, as with "
        f"NCCL_NVLS_ENABLE: 0 in `{pool.name}.slurm.env`, or keep {excess / 2**30:.1f} GiB more free than `plan` asks.",
    )
