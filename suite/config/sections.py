"""The groups of keys that every recipe shares. docs/configuration.md explains each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from suite.config.settings import (
    Count,
    Fraction,
    Location,
    Natural,
    NonNegative,
    OneOrMore,
    Positive,
    Settings,
    absolute,
)

METRICS = (
    *("loss", "accuracy", "margin", "chosen_reward", "rejected_reward", "kl", "mrr", "ndcg", "divergence"),
    *("reward", "teacher_kl", "completion_length", "truncated_share"),
)
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class RunSettings(Settings):
    output_dir: Location
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    train_iters: Count | None = None
    num_train_epochs: Positive | None = None
    logging_steps: Count = 5
    log_completions: bool = False
    save_strategy: Literal["steps", "epoch"] = "steps"
    save_steps: Count = 500
    save_minutes: NonNegative = 30
    save_total_limit: Count | None = None
    no_save_optim: bool = False
    async_save: bool = True
    eval_steps: Count | None = None
    eval_iters: Annotated[int, Field(ge=-1)] = -1
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None

    @field_validator("metric_for_best_model")
    @classmethod
    def _some_recipe_has_it(cls, metric: str | None) -> str | None:
        """Whether this recipe has it shows at the first validation, before any training."""
        name = (metric or "loss").removeprefix("eval_")
        if name not in METRICS and not name.startswith(("rewards/", "pass@", "recall@")):
            raise ValueError(f"it must be one of {', '.join(METRICS)}, rewards/NAME, pass@K or recall@K")
        return metric


class RuntimeSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    transport: Literal["auto", "gloo"] = "auto"
    startup_timeout: Positive = 1800
    stall_timeout: Positive = 600
    save_timeout: Positive = 3600
    max_restarts: Natural = 2
    debug_worker: Annotated[str, Field(pattern=r"^(train|rollout|teacher)-\d+$")] | None = None
    weight_bucket_mb: Positive = 256

    @property
    def weight_bucket_bytes(self) -> int:
        return int(self.weight_bucket_mb * 2**20)


def _model_source(name: str) -> str:
    """A folder as an absolute path; a hub name as it is."""
    folder = absolute(Path(name))
    if not name.strip():
        raise ValueError("it must be a hub name or a folder")
    return str(folder) if folder.exists() or name.startswith((".", "~")) else name


ModelSource = Annotated[str, AfterValidator(_model_source)]


class ModelSettings(Settings):
    model: ModelSource
    torch_dtype: Literal["bfloat16", "float32"] | None = None
    trust_remote_code: bool = False
    moe_aux_loss_coeff: NonNegative = 0.0
    moe_router_dtype: Literal["fp32"] | None = None


class Layout(Settings):
    """How one model is spread over its pool."""

    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    virtual_pipeline_model_parallel_size: Count = 1
    context_parallel_size: Count = 1
    expert_model_parallel_size: Count = 1
    sequence_parallel: bool = False
    decoder_first_pipeline_num_layers: Count | None = None
    decoder_last_pipeline_num_layers: Count | None = None
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    recompute_granularity: Literal["selective", "full", "none"] = "selective"
    recompute_method: Literal["uniform", "block"] = "uniform"
    recompute_num_layers: Count = 1

    @property
    def tp(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def vpp(self) -> int:
        return self.virtual_pipeline_model_parallel_size

    @property
    def cp(self) -> int:
        return self.context_parallel_size

    @property
    def ep(self) -> int:
        return self.expert_model_parallel_size

    def dp(self, gpus: int) -> int:
        return gpus // (self.tp * self.pp * self.cp)

    def for_another(self, has_experts: bool) -> Self:
        """The same groups of ranks for a further model, which may be dense and have another depth."""
        ends = dict.fromkeys(("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"))
        return self.model_copy(update=ends | {"expert_model_parallel_size": self.ep if has_experts else 1})


class TeacherSettings(Layout):
    """What the teacher block can set for the role's models. They split their layers evenly."""

    max_tokens_per_inference_batch: Count | None = None


class BatchSettings(Settings):
    global_batch_size: Count = 16
    micro_batch_size: Count | None = None
    max_tokens_per_microbatch: Count = 8192
    max_tokens_per_inference_batch: Count | None = None


class OptimizerSettings(Settings):
    lr: NonNegative = 1e-5
    min_lr: NonNegative = 0.0
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "cosine"
    lr_decay_iters: Count | None = None
    lr_warmup_iters: Natural = 0
    lr_warmup_fraction: Fraction | None = None
    lr_warmup_init: NonNegative = 0.0
    lr_wsd_decay_iters: Count | None = None
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    weight_decay: NonNegative = 0.1
    clip_grad: NonNegative = 1.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.95
    adam_eps: Positive = 1e-8

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("min_lr", "lr_warmup_init"):
            if getattr(self, name) > self.lr:
                raise ValueError(f"`{name}` ({getattr(self, name)}) is above `lr` ({self.lr}). Lower it")
        if self.lr_warmup_iters and self.lr_warmup_fraction is not None:
            raise ValueError("`lr_warmup_iters` and `lr_warmup_fraction` are both set. Keep one")
        if self.lr_decay_style == "WSD" and self.lr_wsd_decay_iters is None:
            raise ValueError("`lr_decay_style: WSD` needs `lr_wsd_decay_iters`, the length of the decay")
        return self

    def scaled_to(self, lr: float | None) -> Self:
        """The same schedule with another peak."""
        if lr is None:
            return self
        factor = lr / self.lr if self.lr else 0
        rates = {"lr": lr, "min_lr": self.min_lr * factor, "lr_warmup_init": self.lr_warmup_init * factor}
        return self.model_copy(update=rates)


class LoraSettings(Settings):
    tuner_type: Literal["full", "lora"] = "full"
    lora_rank: Count = 8
    lora_alpha: Positive = 32
    lora_dropout: Fraction = 0.0
    target_modules: OneOrMore[str] = ("all-linear",)
    merge_lora: bool = True

    @field_validator("target_modules")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        fused = {
            "linear_qkv": PROJECTIONS[:3],
            "linear_proj": ("o_proj",),
            "linear_fc1": ("gate_proj", "up_proj"),
            "linear_fc2": ("down_proj",),
        }
        names = tuple(part for name in names for part in fused.get(name, (name,)))
        if not names or not set(names) <= {"all-linear", *PROJECTIONS}:
            raise ValueError(f"it takes all-linear, or a list from {', '.join(PROJECTIONS)}")
        return names

    @property
    def enabled(self) -> bool:
        return self.tuner_type == "lora"


class PagingSettings(Settings):
    """None means: on for colocated roles on a GPU, and off otherwise."""

    offload_model: bool | None = None
    offload_optimizer: bool | None = None
    offload_teacher_model: bool | None = None
    sleep_level: Annotated[int, Field(ge=0, le=2)] | None = None
    offload_bucket_mb: Positive = 256

    def resolve(self, colocated: bool, gpu: bool) -> Self:
        """With the defaults filled in. A sampler that has its own GPUs never sleeps."""
        on = colocated and gpu
        defaults = {"offload_model": on, "offload_optimizer": on, "offload_teacher_model": on, "sleep_level": int(on)}
        chosen = defaults | self.model_dump(exclude_none=True)
        return self.model_copy(update=chosen if colocated else chosen | {"sleep_level": 0})


def _plugin(spec: str) -> str:
    place, _, name = spec.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError("it must be file.py:name or module:name")
    return f"{absolute(Path(place))}:{name}" if place.endswith(".py") else spec


Plugin = Annotated[str, AfterValidator(_plugin)]


class SamplingSettings(Settings):
    temperature: float = 0.9
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    max_completion_length: Count = 512
    max_cache_tokens: Count | None = None
    moe_routing_replay: bool = True
    max_lag: Natural = 0

    tools: OneOrMore[Plugin] = ()
    environment: Plugin | None = None
    max_turns: Count | None = None
    tool_timeout: Annotated[float, Field(gt=0, le=86_400)] = 30
    tool_workers: Count = 8

    @field_validator("temperature")
    @classmethod
    def _random(cls, temperature: float) -> float:
        if temperature <= 0:
            raise ValueError("training needs varied samples and divides by it, so it must be above 0. Try 1.0")
        return temperature

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.environment)


class RewardSettings(Settings):
    reward_funcs: OneOrMore[str] = ()
    reward_weights: OneOrMore[float] | None = None
    reward_workers: Natural | None = None
    reward_timeout: Positive = 300

    repetition_n_grams: Count = 3
    repetition_max_penalty: Annotated[float, Field(le=0)] = -1.0
    soft_max_length: Count | None = None
    soft_cache_length: Count | None = None
    cosine_max_len: Count | None = None
    cosine_min_len_value_wrong: float = -0.5
    cosine_max_len_value_wrong: float = 0.0
    cosine_min_len_value_correct: float = 1.0
    cosine_max_len_value_correct: float = 0.5

    @field_validator("reward_funcs")
    @classmethod
    def _locate(cls, specs: tuple[str, ...]) -> Any:
        def locate(spec: str) -> str:
            file, _, function = spec.rpartition(":")
            return f"{absolute(Path(file))}:{function}" if file.endswith(".py") else spec

        return tuple(map(locate, specs))

    def builtin_options(self, max_completion_length: int) -> dict[str, Any]:
        """The settings of the built-in rewards, with the defaults that follow from the completions' length."""
        longest = self.soft_max_length or max_completion_length
        defaults = {"soft_max_length": longest, "soft_cache_length": max(1, longest // 5)}
        return defaults | {"cosine_max_len": max_completion_length} | self.model_dump(exclude_none=True)
