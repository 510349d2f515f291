"""vLLM inside this process, on the pool's own torch.distributed world: importing and starting it."""

import json
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from suite.common.errors import ConfigError
from suite.common.notices import notify
from suite.common.scratch import node_cache
from suite.config.architectures import config_changes
from suite.config.config import Config
from suite.config.vllm import INSTALL, LORA_RANKS
from suite.device.device import Device
from suite.device.pager import Pager
from suite.device.toolchain import compiler_problem
from suite.models.architecture import Architecture
from suite.models.families import reading_config
from suite.models.fields import Fields
from suite.models.quantization import without_quantization
from suite.rollout.vllm_routing import collect_on_first_rank_only, routing_arguments
from suite.rpc.messages import Load
from suite.weights.adapters import Adapters

_TESTED = "0.32."
_CPU_CACHE_BYTES = 1 << 30
_SPARE_STATES = 4  # of recurrent layers: one sequence takes two, and its blocks of keys are as large


def import_vllm(address: str) -> None:
    """`address` is this node's, which vLLM would otherwise find by opening a socket towards the internet."""
    cache = node_cache()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    defaults = {
        "VLLM_HOST_IP": address,
        "VLLM_CACHE_ROOT": str(cache / "vllm"),
        "FLASHINFER_WORKSPACE_BASE": str(cache),
        # It serves no request that has a seed, as all of ours do, but vLLM would still build it at start-up.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    try:
        _refuse(platform_problem())
        from vllm import LLM, __version__  # noqa: F401 - seconds of imports, spent while the controller reads the data
    except ImportError as error:
        _refuse(f"{sys.executable} cannot import vLLM ({error}). {INSTALL}")
    if not __version__.startswith(_TESTED):
        notify(f"hetsuite is tested with vLLM {_TESTED}x, not {__version__}: watch `logprob_gap`.")


def platform_problem(device: Device | None = None) -> str | None:
    """Why this build of vLLM cannot run on this machine, or on the device. vLLM chooses by the machine alone."""
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        return "this vLLM is built for GPUs and finds none here. Run on a machine with a GPU and its driver"
    if device is None or current_platform.is_cpu() != device.gpu:
        return None
    if device.gpu:
        return f"this vLLM is built for CPUs, and the run is on GPUs. {INSTALL}"
    return "this vLLM is built for GPUs, and the run is on the CPU. Give the run a GPU"


def _refuse(problem: str | None) -> None:
    if problem:
        raise ConfigError(f"`use_vllm: true`, but {problem}; or remove the key to use the built-in sampler.")


def _check_build_tools() -> None:
    """On a GPU vLLM samples with Triton's kernels, even in eager mode, and has no plain ones to fall back on."""
    if problem := compiler_problem():
        raise ConfigError(f"vLLM compiles kernels as it starts. {problem}")
    if find_spec("flashinfer") and not find_spec("flashinfer_cubin") and torch.cuda.get_device_capability() >= (9, 0):
        notify(
            "FlashInfer's precompiled kernels are missing, so vLLM may download or compile some at every start. "
            f"On a machine with internet, run `{Path(sys.executable).with_name('vllm')} download-kernels` once."
        )


def start_engine(
    config: Config, load: Load, model: Architecture, adapters: Adapters | None, device: Device, pager: Pager, level: int
) -> Any:
    """With random weights. Every rank of the pool must call this; consecutive ranks form a replica.

    Keep the result until the process ends: dropping it destroys the default process group.
    """
    from vllm import LLM

    assert config.vllm
    _refuse(platform_problem(device))
    dtype = device.dtype(config.model.torch_dtype)
    fields = _model_fields(config, load, model)
    arguments: dict[str, Any] = {
        "distributed_executor_backend": "external_launcher",
        "load_format": "dummy",
        "config_format": "hf",
        "generation_config": "vllm",  # not the model's sampling defaults
        "language_model_only": "text_config" in fields,
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "dtype": str(dtype).removeprefix("torch."),
        "seed": config.run.seed,
        "max_model_len": model.max_positions,
    }
    if model.tower and load.images:
        if model.tower.two_way and not device.gpu:
            notify("On a CPU, vLLM does not let an image's tokens see each other, so `logprob_gap` will be high.")
        arguments |= {
            "language_model_only": False,
            "skip_tokenizer_init": False,  # its processor tells it how large an image can be
            "mm_processor_kwargs": model.tower.processor_kwargs,
            "mm_device_do_normalize": False,  # the pixels come normalised
            "mm_processor_cache_gb": 0,
            "limit_mm_per_prompt": {"video": 0},
        }
    if adapters:
        if device.gpu and dtype == torch.float32:
            raise ConfigError("vLLM's LoRA kernels take 16 bits only. Use `torch_dtype: bfloat16`.")
        rank = next(rank for rank in LORA_RANKS if rank >= adapters.rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "lora_target_modules": _fused(adapters.targets)}
    if config.vllm.vllm_enable_expert_parallel and not device.gpu:  # vLLM 0.32's CPU kernel crashes
        raise ConfigError("`vllm_enable_expert_parallel` needs GPUs. Remove it.")
    if device.gpu:
        _check_build_tools()
        arguments |= {"enable_sleep_mode": level > 0, "gpu_memory_utilization": _memory_share(config, pager, level)}
    if size := _cache_bytes(config, model, dtype):
        arguments["kv_cache_memory_bytes"] = size
    elif not device.gpu:
        arguments["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
    arguments |= routing_arguments(config, model)
    arguments |= config.vllm.engine_arguments()
    arguments["enforce_eager"] |= not device.gpu

    if not device.gpu:
        _communicate_over_gloo()
    elif len(config.pool("rollout").roles) > 1:
        # Unless a stream was set, vLLM 0.32 makes a new one current for good, and DDP's hooks would stay on the old.
        torch.cuda.set_stream(torch.cuda.current_stream())
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(device.handle.index or 0))
    try:
        generators = [device.handle] if device.gpu else []  # vLLM seeds the trainer's
        with torch.random.fork_rng(generators), tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(fields))
            llm = LLM(load.models["policy"], hf_config_path=folder, **arguments)
    except (TypeError, ValueError) as error:  # how vLLM refuses its arguments, and too little memory
        raise ConfigError(f"vLLM did not start: {error}\nIts argument NAME is the key `vllm_NAME`.") from error
    collect_on_first_rank_only(llm.llm_engine)
    return llm


def _model_fields(config: Config, load: Load, model: Architecture) -> Fields:
    """The config.json of the model that the trainer has: dequantised, with the run's RoPE, and no unused tower."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    folder = Path(load.models["policy"])
    with reading_config(folder) as stored:
        fields = without_quantization(stored | config_changes(config, folder))
    text = _with_implied_fields(fields.get("text_config", fields)) | {"vocab_size": load.vocab}
    if "text_config" not in fields:
        return text
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.get("model_type"))
    if text_class and not (model.tower and load.images):
        return text | {"architectures": [text_class], "tie_word_embeddings": model.tied}
    return fields | {"text_config": text}


def _with_implied_fields(text: Fields) -> Fields:
    """What transformers' code for a type always does, and vLLM does only if the config says so."""
    kind = text.get("model_type", "")
    if kind == "deepseek_v3":
        return text | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    for name in ("rope_parameters", "rope_scaling"):
        if kind.startswith("qwen3") and "mrope_section" in (text.get(name) or {}):
            return text | {name: text[name] | {"mrope_interleaved": True}}
    return text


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
        return 0.85 * free / total  # its CUDA graphs stay on the GPU while it sleeps
    return max(0.05, 0.5 * (free - sum(part.size for part in pager.parts if not part.resident)) / total)


def _cache_bytes(config: Config, model: Architecture, dtype: torch.dtype) -> int | None:
    """vLLM wants room for one sequence of the greatest length, in whole blocks, and a spare block."""
    assert config.sampling
    assert config.vllm
    if not config.sampling.max_cache_tokens:
        return None
    tokens = max(config.sampling.max_cache_tokens, config.vllm.vllm_max_model_len or model.max_positions) + 256
    shape = model.cache_shape
    size = tokens * shape.token_bytes(dtype.itemsize) + _SPARE_STATES * shape.row_bytes(dtype.itemsize)
    return size // min([config.replica_size, *(layer.kv_heads for layer in shape.layers)])
