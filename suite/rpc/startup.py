"""The controller's half of the rendezvous: see what every worker found, give each a device, form the groups."""

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.rpc.messages import Join, Probe, Probed
from suite.rpc.workers import Worker, Workers


class Startup:
    def __init__(self, config: Config, workers: Workers) -> None:
        """Return at once, so that the controller can read the data while the workers import their libraries."""
        self._config, self._workers = config, workers
        probe = Probe(config.model_dump_json())
        self._probes = [workers.send(worker, probe) for worker in workers.all]

    def join(self) -> bool:
        """Return whether the run is on GPUs."""
        workers, limit = self._workers, (self._config.runtime.startup_timeout, "startup_timeout")
        found: list[Probed] = workers.wait(self._probes, "start", *limit)
        any_gpu = any(probed.gpus for probed in found)
        gpus = [self._gpu(worker, probed, any_gpu) for worker, probed in zip(workers.all, found, strict=True)]
        self.versions = [probed.versions for probed in found]
        self._compare_versions(found)
        store = found[0].store
        assert store
        workers.wait(
            [workers.send(worker, Join(gpu, store)) for worker, gpu in zip(workers.all, gpus, strict=True)],
            "start",
            *limit,
        )
        return gpus[0] is not None

    def _gpu(self, worker: Worker, probed: Probed, any_gpu: bool) -> int | None:
        config, launcher, hello = self._config, self._workers.launcher, worker.hello.result()
        expected = launcher.job_id is not None and worker.pool.slurm.gpu_type != "none"
        if config.runtime.device == "cpu" or (config.runtime.device == "auto" and not any_gpu and not expected):
            return None
        index = launcher.first_gpu(worker.pool, hello.node) + hello.local_rank
        if index < probed.gpus:
            return index
        fix = (
            "Lower `gpus`, or colocate the roles"
            if probed.gpus
            else "Install a CUDA build of torch and check the driver"
        )
        raise ConfigError(
            f"{config.name}: {worker} needs GPU {index}, but torch {probed.versions['torch']} sees {probed.gpus} GPUs "
            f"there. {fix}; or set `device: cpu` to train without GPUs."
        )

    def _compare_versions(self, found: list[Probed]) -> None:
        for worker, probed in zip(self._workers.all, found, strict=True):
            staged = self._config.runtime.transport == "gloo" and worker.pool.name != "train"
            if probed.versions.get("nccl") != found[0].versions.get("nccl") and not staged:
                raise ConfigError(
                    f"{worker} has {probed.versions}, but {self._workers.all[0]} has {found[0].versions}. "
                    "Use one NCCL version, or `transport: gloo` between the pools."
                )
