"""vLLM inside this process, on the pool's own torch.distributed world: starting it, and its sleep."""

import logging
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from suite.common.errors import ConfigError
from suite.common.scratch import node_cache
from suite.config.config import Config
from suite.config.vllm import INSTALL, LORA_RANKS
from suite.device.device import Device
from suite.device.pager import PagedPart, Pager
from suite.models.architecture import Architecture
from suite.rollout.kv_cache import elements_per_token
from suite.rpc.messages import Load
from suite.weights.adapters import Adapters

log = logging.getLogger(__name__)

_TESTED = "0.32."
_CPU_CACHE_BYTES = 1 << 30


def import_vllm(address: str) -> None:
    """`address` is this node's, which vLLM would otherwise find by opening a socket towards the internet."""
    cache = node_cache()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    defaults = {
        "VLLM_HOST_IP": address,
        "VLLM_CACHE_ROOT": str(cache / "vllm"),
        "FLASHINFER_WORKSPACE_BASE": str(cache),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    try:
        from vllm import LLM, __version__  # noqa: F401 - seconds of imports, spent while the controller reads the data
    except ImportError as error:
        problem = f"`use_vllm: true`, but {sys.executable} cannot import vLLM ({error})"
        raise ConfigError(f"{problem}. {INSTALL}; or remove the key to use the built-in sampler.") from None
    if not __version__.startswith(_TESTED):
        log.warning("hetsuite is tested with vLLM %sx, not %s: watch `logprob_gap`", _TESTED, __version__)


def start_engine(
    config: Config, load: Load, model: Architecture, adapters: Adapters | None, device: Device, pager: Pager, level: int
) -> Any:
    """With random weights. Every rank of the pool must call this; consecutive ranks form a replica.

    Keep the result until the process ends: dropping it destroys the default process group.
    """
    from vllm import LLM

    assert config.vllm
    dtype = device.dtype(config.model.torch_dtype)
    arguments: dict[str, Any] = {
        "distributed_executor_backend": "external_launcher",
        "load_format": "dummy",
        "config_format": "hf",
        "generation_config": "vllm",  # not the model's sampling defaults
        "hf_overrides": {"vocab_size": load.vocab},
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "dtype": str(dtype).removeprefix("torch."),
        "seed": config.run.seed,
        "max_model_len": model.max_positions,
    }
    if adapters:
        if device.gpu and dtype == torch.float32:
            raise ConfigError("vLLM's LoRA kernels take 16 bits only. Use `torch_dtype: bfloat16`.")
        rank = next(rank for rank in LORA_RANKS if rank >= adapters.rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "lora_target_modules": _fused(adapters.targets)}
    if config.vllm.vllm_enable_expert_parallel and not device.gpu:  # vLLM 0.32's CPU kernel crashes
        raise ConfigError("`vllm_enable_expert_parallel` needs GPUs. Remove it.")
    if device.gpu:
        arguments |= {"enable_sleep_mode": level > 0, "gpu_memory_utilization": _memory_share(config, pager, level)}
    if size := _cache_bytes(config, model, dtype) or (0 if device.gpu else _CPU_CACHE_BYTES):
        arguments["kv_cache_memory_bytes"] = size
    arguments |= config.vllm.engine_arguments()
    arguments["enforce_eager"] |= not device.gpu

    if not device.gpu:
        _communicate_over_gloo()
    elif len(config.pool("rollout").roles) > 1:
        # Unless a stream was set, vLLM 0.32 makes a new one current for good, and DDP's hooks would stay on the old.
        torch.cuda.set_stream(torch.cuda.current_stream())
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(device.handle.index or 0))
    try:
        with torch.random.fork_rng([device.handle] if device.gpu else []):  # it seeds the trainer's generators
            return LLM(load.models["policy"], **arguments)
    except (TypeError, ValueError) as error:  # how vLLM refuses its arguments, and too little memory
        raise ConfigError(f"vLLM did not start: {error}\nIts argument NAME is the key `vllm_NAME`.") from error


def _communicate_over_gloo() -> None:
    """Make a replica's CPU ranks talk as they would across nodes.

    Under the external launcher, vLLM 0.32 gives its shared memory the same name in every run, and fails if that name
    exists: while another run is on the machine, and after any that did not shut the engine down.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def _fused(projections: list[str]) -> list[str]:
    """vLLM's names for the layers that hold these."""
    fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
    fused |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
    return sorted({*projections, *(fused.get(name, name) for name in projections)})


def _memory_share(config: Config, pager: Pager, level: int) -> float:
    """Most of what the pool's other roles leave. Unless vLLM sleeps, their activations need room beside it."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if len(config.pool("rollout").roles) == 1:
        return 0.9 * free / total
    if level:
        return 0.85 * free / total  # NCCL takes more once the trainer's groups are used
    return max(0.05, 0.5 * (free - sum(part.size for part in pager.parts if not part.resident)) / total)


def _cache_bytes(config: Config, model: Architecture, dtype: torch.dtype) -> int | None:
    """vLLM wants room for one sequence of the greatest length, in whole blocks, and a spare block."""
    assert config.sampling
    assert config.vllm
    if not config.sampling.max_cache_tokens:
        return None
    tokens = max(config.sampling.max_cache_tokens, config.vllm.vllm_max_model_len or model.max_positions) + 256
    return tokens * elements_per_token(model) * dtype.itemsize // min(config.replica_size, model.kv_heads)


class SleepingWeights(PagedPart):
    """vLLM moves its own memory. It falls asleep as a whole, and wakes one part at a time."""

    def __init__(self, engine: Any, level: int) -> None:
        super().__init__("sampler weights", (), paged=level > 0, kept=level == 1, constant=True)
        self._engine = engine
        self.loaded = False  # random weights are not worth keeping

    def release(self) -> None:
        self.saved = self.kept and self.loaded
        self._engine.sleep(1 if self.saved else 2)
        self.resident = False

    def allocate(self) -> None:
        self._engine.wake_up(["weights"])  # empties torch's cache first


class SleepingCache(PagedPart):
    def __init__(self, engine: Any, weights: SleepingWeights) -> None:
        super().__init__("sampler cache", (), paged=weights.paged, kept=False, constant=False)
        self._engine, self._weights = engine, weights

    def release(self) -> None:
        if self._weights.resident:
            self._weights.release()

    def allocate(self) -> None:
        self._engine.wake_up(["kv_cache"])
