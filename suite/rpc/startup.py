"""The controller's half of the rendezvous: see what every worker found, give each a device, form the groups."""

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.rpc.messages import Join, Probe, Probed
from suite.rpc.workers import Worker, Workers


class Startup:
    def __init__(self, config: Config, workers: Workers) -> None:
        """Return at once, so that the controller can read the data while the workers import their libraries."""
        self._config, self._workers = config, workers
        self._limit = config.runtime.startup_timeout, "startup_timeout"
        probe = Probe(config.model_dump_json())
        self._probes = [workers.send(worker, probe) for worker in workers.all]

    def join(self) -> bool:
        """Return whether the run is on GPUs."""
        workers = self._workers.all
        found: list[Probed] = self._workers.wait(self._probes, "start", *self._limit)
        self.versions = {worker: probed.versions for worker, probed in zip(workers, found, strict=True)}
        gpus = [self._gpu(worker, probed, found) for worker, probed in zip(workers, found, strict=True)]
        self._compare_versions(found)
        joins = [(worker, Join(gpu, self._workers.store.access)) for worker, gpu in zip(workers, gpus, strict=True)]
        self._workers.call_each(joins, "start", *self._limit)
        return any(gpu is not None for gpu in gpus)

    def _wants_gpu(self, worker: Worker, found: list[Probed]) -> bool:
        """`device: auto` takes the CPU only where there is no GPU, never because torch cannot use one."""
        if (device := self._config.runtime.device) != "auto":
            return device != "cpu"
        if any(probed.gpus for probed in found):
            return True
        if self._workers.launcher.job_id is not None:
            return worker.pool.slurm.gpu_type != "none"
        return any(probed.why_no_gpus for probed in found)

    def _gpu(self, worker: Worker, probed: Probed, found: list[Probed]) -> int | None:
        if not self._wants_gpu(worker, found):
            return None
        hello = worker.hello.result()
        index = self._workers.launcher.first_gpu(worker.pool, hello.node) + hello.local_rank
        if index < probed.gpus:
            return index
        fix = probed.why_no_gpus or "Install a CUDA build of torch and check the driver"
        if probed.gpus:
            fix = "Lower `gpus`, or colocate the roles"
        problem = f"{worker} needs GPU {index}, but torch {probed.versions['torch']} sees {probed.gpus} GPUs there"
        raise ConfigError(f"{self._config.name}: {problem}. {fix}; or set `device: cpu` to train without GPUs.")

    def _compare_versions(self, found: list[Probed]) -> None:
        for worker, probed in zip(self._workers.all, found, strict=True):
            staged = self._config.runtime.transport == "gloo" and worker.pool != self._workers.all[0].pool
            if probed.versions.get("nccl") != found[0].versions.get("nccl") and not staged:
                raise ConfigError(
                    f"{worker} has {probed.versions}, but {self._workers.all[0]} has {found[0].versions}. "
                    "Use one NCCL version, or `transport: gloo` between the pools."
                )
