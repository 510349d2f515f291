"""The settings of vLLM as the sampler."""

import json
import math
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, field_validator

from suite.common.errors import ConfigError
from suite.config.settings import Count, MayChange, Noted, Settings
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture

if TYPE_CHECKING:
    from suite.config.config import Config

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for
INSTALL = "Install the extra `hetsuite[vllm]`, or name an environment that has it in `rollout.slurm.python`"
_ONE_WINDOW = {"Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe"}  # vLLM reads no window per layer for these

# Engine arguments that the weight stream, the rendezvous or the log-probabilities depend on.
_RESERVED = frozenset(
    """
    config_format data_parallel_size distributed_executor_backend dtype enable_lora enable_sleep_mode generation_config
    hf_config_path hf_overrides language_model_only load_format logprobs_mode max_lora_rank
    mm_device_do_normalize model pipeline_parallel_size prefill_context_parallel_size seed skip_tokenizer_init
    spec_method speculative_config
    """.split()  # noqa: SIM905
)


class VllmSettings(Settings):
    """Each `vllm_NAME` is vLLM's engine argument NAME."""

    use_vllm: Noted[bool] = False  # Samples with vLLM instead of the built-in sampler.
    vllm_tensor_parallel_size: MayChange[Count] = 1  # GPUs per replica, whatever the trainer's layout.
    vllm_enable_expert_parallel: MayChange[bool] = False  # Deals out whole experts instead of slicing each.
    vllm_gpu_memory_utilization: MayChange[Annotated[float, Field(gt=0, le=1)] | None] = None
    """vLLM's share of a GPU's memory. Unset: chosen to fit beside the other roles."""
    vllm_max_model_len: MayChange[Annotated[int, Field(ge=2)] | None] = None
    """Tokens of prompt and completion together. Unset: the model's positions."""
    vllm_max_num_seqs: MayChange[Count | None] = None  # Sequences in one engine step.
    vllm_max_num_batched_tokens: MayChange[Count | None] = None  # Tokens in one engine step.
    vllm_enable_prefix_caching: MayChange[bool] = True  # Lets a prompt's samples share its computation.
    vllm_enforce_eager: MayChange[bool] = False  # No compilation or CUDA graphs: quicker to start, slower to decode.
    vllm_disable_cascade_attn: MayChange[bool | None] = None  # Turns vLLM's cascade attention off.
    vllm_disable_custom_all_reduce: MayChange[bool] = True
    """That kernel needs CUDA IPC, which the workers' `expandable_segments` allocator rules out. To use it, also set
    `PYTORCH_CUDA_ALLOC_CONF` in `slurm.env`."""
    vllm_engine_kwargs: MayChange[dict[str, Any]] = {}  # noqa: RUF012 - pydantic copies defaults
    """Further engine arguments. Those that hetsuite depends on are refused."""

    @field_validator("vllm_engine_kwargs", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """ms-swift's files often hold it as JSON."""
        return json.loads(value) if isinstance(value, str) else value or {}

    @field_validator("vllm_engine_kwargs")
    @classmethod
    def _not_taken(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if f"vllm_{name}" in cls.model_fields:
                raise ValueError(f"`{name}` has a key of its own. Set `vllm_{name}`")
            if name == "hf_token":
                raise ValueError("`hf_token` would be stored in the run folder, and vLLM downloads nothing. Remove it")
            if name in _RESERVED:
                raise ValueError(f"hetsuite depends on its own value of `{name}`. Remove it")
        return arguments

    def engine_arguments(self) -> dict[str, Any]:
        values = self.model_dump(exclude={"use_vllm", "vllm_engine_kwargs"}, exclude_none=True)
        return {key.removeprefix("vllm_"): value for key, value in values.items()} | self.vllm_engine_kwargs


def check_vllm_settings(config: "Config") -> None:
    """What vLLM would refuse of any model."""
    if not config.uses_vllm:
        return
    assert config.sampling
    temperature = config.sampling.temperature
    rank = config.lora.lora_rank
    if not 0.01 <= temperature <= 2:
        raise ConfigError(f"vLLM samples between 0.01 and 2, not at `temperature: {temperature}`. Change it.")
    if config.lora.enabled and rank > LORA_RANKS[-1]:
        raise ConfigError(f"vLLM takes adapters up to rank {LORA_RANKS[-1]}, not `lora_rank: {rank}`. Lower it.")


def check_vllm(config: "Config", model: Architecture, adapted: Collection[str]) -> None:
    """Refuse what vLLM would refuse only after the job has queued. `adapted` are the linear layers with LoRA."""
    if not config.uses_vllm:
        return
    assert config.vllm and config.sampling
    if cause := _model_problem(model):
        raise ConfigError(f"vLLM would not compute this model as the trainer does: it {cause}. Remove `use_vllm`.")
    if problem := _split_problem(config, model, config.replica_size):
        sizes = [size for size in range(1, config.pool("rollout").gpus + 1) if not _split_problem(config, model, size)]
        key = f"`vllm_tensor_parallel_size: {config.replica_size}`"
        raise ConfigError(f"{key} {problem}. Valid sizes here: {', '.join(map(str, sizes))}.")
    longest = config.vllm.vllm_max_model_len
    if longest and longest > model.max_positions:
        raise ConfigError(f"`vllm_max_model_len: {longest}` is beyond the model's {model.max_positions}. Lower it.")
    limit = model.verdict.length_limit if isinstance(model, TracedArchitecture) else None
    if limit and (longest or model.max_positions) > limit:
        problem = "vLLM would give every sequence the RoPE that the trainer gives only to those"
        raise ConfigError(f"{problem} beyond {limit} tokens. Set `vllm_max_model_len: {limit}`, or remove `use_vllm`.")
    if config.vllm.vllm_enable_expert_parallel and not model.experts:
        raise ConfigError("`vllm_enable_expert_parallel` needs a mixture-of-experts model. Remove it.")
    if config.lora.enabled:
        _check_adapters(config, model, adapted)


def _check_adapters(config: "Config", model: Architecture, adapted: Collection[str]) -> None:
    for key in ("target_parameters", "modules_to_save"):
        if getattr(config.lora, key):
            raise ConfigError(f"vLLM takes only the adapters of linear layers. Remove `{key}`, or `use_vllm`.")
    if model.tower and any(model.tower.part_of(name) != "llm" for name in adapted):
        problem = "vLLM takes no adapters for the tower or the projector"
        raise ConfigError(f"{problem}. Set `freeze_vit` and `freeze_aligner` to true, or remove `use_vllm`.")
    targets = sorted({name.rpartition(".")[2] for name in adapted})
    if "kv_b_proj" in targets:
        others = ", ".join(target for target in targets if target != "kv_b_proj") or "o_proj"
        problem = "vLLM's latent attention decodes without the adapter of kv_b_proj"
        raise ConfigError(f"{problem}. Set `target_modules: [{others}]`, or remove `use_vllm`.")


def vllm_notices(config: "Config") -> Iterator[str]:
    if not (config.vllm and config.sampling and config.uses_vllm):
        return
    if not config.pool("rollout").slurm.python and not find_spec("vllm"):  # the job's environment may still have it
        yield f"`use_vllm: true` needs vLLM, which this environment lacks. {INSTALL}."
    needed = (config.data.max_length or 1) + config.sampling.max_completion_length
    if (longest := config.vllm.vllm_max_model_len) and longest < needed:
        yield f"`vllm_max_model_len: {longest}` counts the prompt too, so it can cut completions short or stop the run."


def _model_problem(model: Architecture) -> str | None:
    if model.family == "Qwen2" and model.heads * model.head_dim != model.hidden:
        return "ignores a Qwen2 model's `head_dim`"
    if model.family in _ONE_WINDOW and len({layer.window for layer in model.cache_shape.layers}) > 1:
        return "gives all its layers the same sliding window"
    if isinstance(model, TracedArchitecture) and "dynamic" in model.rope_types:
        return "takes dynamic RoPE at its greatest length for every sequence"
    return None


def _split_problem(config: "Config", model: Architecture, size: int) -> str | None:
    assert config.vllm
    pool = config.pool("rollout")
    by_expert = config.vllm.vllm_enable_expert_parallel and model.experts
    per_node = pool.gpus // pool.nnodes if pool.nnodes else pool.slurm.gpus_per_node or pool.gpus
    rules = [
        (pool.gpus % size, f"does not divide the {pool.gpus} `gpus` that sample"),
        (per_node % size if pool.nnodes else size > per_node, f"does not fit the {per_node} GPUs of a node"),
        (model.heads % size, f"does not divide the model's {model.heads} attention heads"),
        (
            model.kv_heads % size and size % model.kv_heads,
            f"is neither a divisor nor a multiple of the model's {model.kv_heads} key-value heads",
        ),
        (not by_expert and model.ffn % size, f"does not divide the model's MLP width, {model.ffn}"),
        (
            math.ceil(model.vocab / 64) * 64 % size,
            "does not divide the vocabulary, which vLLM pads to a multiple of 64",
        ),
    ]
    return next((problem for broken, problem in rules if broken), None)
