"""The groups of keys that every recipe shares."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from suite.config.settings import (
    Count,
    Fraction,
    Location,
    Mark,
    MayChange,
    Natural,
    NonNegative,
    Noted,
    OneOrMore,
    Positive,
    Settings,
    absolute,
)
from suite.models.hub import at_revision
from suite.models.tower import ModelPart

METRICS = (
    *("loss", "accuracy", "margin", "chosen_reward", "rejected_reward", "kl", "mrr", "ndcg", "divergence"),
    *("reward", "teacher_kl", "completion_length", "truncated_share", "unscored_share", "turns", "max_turns_share"),
    *("tool_calls", "tool_errors", "tool_timeouts", "malformed_calls", "failed_share"),
)

ROPE_TYPES = ("linear", "dynamic", "yarn", "longrope", "llama3")
_ROPE_FIELDS = (
    *("rope_type", "factor", "original_max_position_embeddings", "rope_theta", "attention_factor", "beta_fast"),
    *("beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor", "low_freq_factor"),
    *("high_freq_factor", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
)


class RunSettings(Settings):
    output_dir: MayChange[Location]  # The run folder. Running again with the same one resumes.
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42  # For data order, samples, new weights and dropout.
    train_iters: MayChange[Count | None] = None  # The number of steps to train for.
    num_train_epochs: MayChange[Positive | None] = None
    """Passes over the data. The first limit reached ends the run. With neither, one."""
    logging_steps: MayChange[Count] = 5  # Steps between logged rows. The first and each saved step are logged too.
    log_completions: MayChange[bool] = False  # Writes the samples and their rewards to `completions.jsonl`.
    save_strategy: MayChange[Literal["steps", "epoch"]] = "steps"  # Save every `save_steps`, or after each epoch.
    save_steps: MayChange[Count] = 500  # Steps between checkpoints. The last step is always saved.
    save_minutes: MayChange[NonNegative] = 30  # The longest time between checkpoints. 0 sets no limit.
    save_total_limit: MayChange[Count | None] = None  # Checkpoints to keep. The last and the best always stay.
    no_save_optim: MayChange[bool] = False
    """Saves without the optimizer's state, so a resumed run starts it afresh. Saves by the clock or before a stop keep
    it."""
    async_save: MayChange[bool] = True  # Lets training go on while a checkpoint is written.
    eval_steps: MayChange[Count | None] = None
    """Steps between validations. One also runs before the first step and at every save."""
    eval_iters: MayChange[Annotated[int, Field(ge=-1)]] = -1  # Batches per validation: -1 for all rows, 0 for none.
    metric_for_best_model: str | None = None
    """The validation metric that picks the best checkpoint, with or without `eval_`. Unset: the recipe's own."""
    greater_is_better: bool | None = None
    """Unset: true, except for `loss`, `kl`, `teacher_kl`, `divergence`, and the measures of episodes that failed."""

    @field_validator("metric_for_best_model")
    @classmethod
    def _some_recipe_has_it(cls, metric: str | None) -> str | None:
        """Whether this recipe has it shows at the first validation, before any training."""
        name = (metric or "loss").removeprefix("eval_")
        if name not in METRICS and "/" not in name and not name.startswith(("pass@", "recall@")):
            raise ValueError(f"it must be one of {', '.join(METRICS)}, pass@K, recall@K, rewards/NAME or SET/METRIC")
        return metric


class RuntimeSettings(Settings):
    device: MayChange[Literal["auto", "cpu", "cuda"]] = "auto"
    """On a CPU, `gpus: N` means N processes. Under Slurm, `auto` takes the CPU only with `slurm.gpu_type: none`."""
    transport: MayChange[Literal["auto", "gloo"]] = "auto"
    """How tensors travel between pools. `auto` is NCCL on GPUs. `gloo` goes through host memory, for pools with
    different networks or NCCL versions."""
    startup_timeout: MayChange[Positive] = 1800  # Seconds without progress allowed while starting and loading.
    stall_timeout: MayChange[Positive] = 600  # Seconds allowed for a microbatch, decoding step or weight bucket.
    save_timeout: MayChange[Positive] = 3600  # Seconds without progress allowed while saving.
    max_restarts: MayChange[Natural] = 2  # How often a failed run restarts within one allocation.
    replica_failover: MayChange[bool] = True
    """In a pool that only samples, each replica is a job step of its own, which may fail alone. With false they fail
    with the run, and get their weights faster, by one NCCL broadcast."""
    max_replica_restarts: MayChange[Natural] = 3  # How often in a row a lost replica is started again.
    replica_wait: MayChange[NonNegative] = 300  # Seconds to wait with no replica left, before saving and requeueing.
    debug_worker: MayChange[Annotated[str, Field(pattern=r"^(train|rollout|judge|teacher(\.[\w-]+)?)-\d+$")] | None] = (
        None
    )
    """A worker, such as `train-0`, that waits for a debugger."""
    weight_bucket_mb: MayChange[Positive] = 256
    """Weights are sent and saved in buckets of this size. A device holds at most two."""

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


def _rope_scaling(value: Any) -> Any:
    """From any of ms-swift's forms (a type's name, a mapping, or one as JSON text) to a mapping with a `rope_type`."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("{") else {"rope_type": value}
    if not isinstance(value, dict):
        raise ValueError("it takes a type, such as yarn, or a mapping, such as {rope_type: yarn, factor: 4}")
    scaling = dict(value)
    kind = scaling.setdefault("rope_type", scaling.pop("type", None))
    if kind not in ROPE_TYPES:
        raise ValueError(f"its `rope_type` must be one of {', '.join(ROPE_TYPES)}")
    if unknown := [name for name in scaling if name not in _ROPE_FIELDS]:
        raise ValueError(f"it has no field `{unknown[0]}`. It takes {', '.join(_ROPE_FIELDS)}")
    for name, kinds in (("factor", (int, float)), ("original_max_position_embeddings", (int,))):
        if name in scaling and not (type(scaling[name]) in kinds and 1 <= scaling[name] < 2**31):
            raise ValueError(f"its `{name}` must be a number, 1 or more")
    return scaling


class ModelSettings(Settings):
    model: ModelSource  # A Hugging Face name or a folder, with safetensors weights.
    model_revision: Annotated[str | None, Mark.COMPARED_WHEN_KNOWN] = None
    """A branch, tag or commit of `model` on the hub. Unset: `main`. A run stays at the commit that it began with."""
    torch_dtype: Annotated[Literal["bfloat16", "float32"] | None, Mark.COMPARED_WHEN_KNOWN] = None
    """The precision of weights and activations. Unset: bfloat16 on a GPU, float32 on a CPU."""
    trust_remote_code: MayChange[bool] = False  # Lets the model's repository run its own tokenizer code.
    moe_aux_loss_coeff: NonNegative = 0.0  # The weight of a mixture of experts' load-balancing loss.
    moe_router_dtype: Noted[Literal["fp32"] | None] = None
    """`fp32` computes the routers' product in float32, in the trainer and the built-in sampler. Unset: in
    `torch_dtype`."""
    model_impl: MayChange[Literal["auto", "transformers"]] = "auto"
    """`transformers` runs its layers even for the families that have a hand-written fast path."""
    rope_scaling: Annotated[dict[str, Any], BeforeValidator(_rope_scaling)] | None = None
    """Replaces the RoPE scaling of all the run's models, and of what it saves: transformers' fields, as in
    `{rope_type: yarn, factor: 4}`, or only a type, such as `yarn`, with `max_model_len`."""
    max_model_len: Count | None = None
    """The positions that `rope_scaling` must reach. Without a `factor`, it gets the smallest whole one that does."""
    freeze_vit: bool = True  # Keeps a vision tower as it is. With LoRA, it then gets no adapters.
    freeze_aligner: bool = True  # The same for the projector between the tower and the language model.
    freeze_llm: bool = False  # The same for the language model, with its embeddings and its head.

    @property
    def frozen_parts(self) -> tuple[ModelPart, ...]:
        flags: dict[ModelPart, bool] = {"vit": self.freeze_vit, "aligner": self.freeze_aligner, "llm": self.freeze_llm}
        return tuple(part for part, frozen in flags.items() if frozen)

    @property
    def source(self) -> str:
        return at_revision(self.model, self.model_revision)

    @model_validator(mode="after")
    def _only_the_hub_has_revisions(self) -> Self:
        if self.model_revision and Path(self.model).is_absolute():
            raise ValueError("`model_revision` is for a model on the hub, and `model` is a folder. Remove it")
        return self

    @model_validator(mode="after")
    def _scaling_has_a_reach(self) -> Self:
        if self.max_model_len and not self.rope_scaling:
            raise ValueError("`max_model_len` needs `rope_scaling`. To limit the rows' length, set `max_length`")
        if self.rope_scaling and not (self.max_model_len or "factor" in self.rope_scaling):
            raise ValueError("`rope_scaling` needs a `factor`, or `max_model_len`. Add one")
        return self


class Layout(Settings):
    """How one model is spread over its pool."""

    tensor_model_parallel_size: MayChange[Count] = 1
    """GPUs that split each layer (TP). It must divide the attention heads, the MLP width and a node's GPUs."""
    pipeline_model_parallel_size: MayChange[Count] = 1  # Stages that the layers are dealt out to (PP).
    virtual_pipeline_model_parallel_size: MayChange[Count] = 1  # Chunks per stage, for the interleaved schedule.
    context_parallel_size: MayChange[Count] = 1
    """GPUs that split each sequence (CP). TP x CP must divide the attention heads."""
    expert_model_parallel_size: MayChange[Count] = 1
    """GPUs that the experts are dealt out to (EP). It must divide the experts, and `gpus` / PP."""
    sequence_parallel: MayChange[bool] = False
    """With TP above 1, also splits the activations between layers. A mixture of experts always does."""
    decoder_first_pipeline_num_layers: MayChange[Count | None] = None  # Layers on the first pipeline stage.
    decoder_last_pipeline_num_layers: MayChange[Count | None] = None  # Layers on the last pipeline stage.
    overlap_grad_reduce: MayChange[bool] = False  # Reduces gradients during the backward pass.
    overlap_param_gather: MayChange[bool] = False
    """Gathers updated weights during the forward pass. It turns `overlap_grad_reduce` on."""
    recompute_granularity: MayChange[Literal["selective", "full", "none"]] = "selective"
    """What the backward pass computes again, to save memory. `selective`: the copies of a shared prefix's keys and
    values. `full`: whole layers."""
    recompute_method: MayChange[Literal["uniform", "block"]] = "uniform"
    """For `full`. `uniform` recomputes all layers, in runs of `recompute_num_layers`. `block` recomputes only that many
    per stage."""
    recompute_num_layers: MayChange[Count] = 1  # See `recompute_method`.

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

    def dp_rank(self, rank: int, gpus: int) -> int:
        """Megatron orders ranks as tp, cp, dp, pp."""
        return rank // (self.tp * self.cp) % self.dp(gpus)

    def for_another(self, has_experts: bool) -> Self:
        """The same groups of ranks for a further model, which may be dense and have another depth."""
        ends = dict.fromkeys(("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"))
        return self.model_copy(update=ends | {"expert_model_parallel_size": self.ep if has_experts else 1})


class TeacherSettings(Layout):
    """What the teacher block can set for the role's models. They split their layers evenly."""

    max_tokens_per_inference_batch: MayChange[Count | None] = None  # The token budget of one pass of the teacher.
    seq_kd_tensor_parallel_size: MayChange[Count] = 1
    """The GPUs that hold one copy of the teacher while it samples for `seq_kd`. Above 1, vLLM samples."""


class BatchSettings(Settings):
    global_batch_size: Count = 16
    """Rows per step; for `grpo` and `ppo`, completions. It must divide by the data-parallel size."""
    micro_batch_size: MayChange[Count | None] = None
    """A cap on the sequences per microbatch, or on rows where the loss compares a row's sequences."""
    max_tokens_per_microbatch: MayChange[Count] = 8192
    """The token budget of one forward and backward pass. A longer sequence gets a microbatch to itself."""
    max_tokens_per_inference_batch: MayChange[Count | None] = None
    """The budget of passes without gradients, where it also lifts `micro_batch_size`. Unset: as for training."""


class OptimizerSettings(Settings):
    lr: NonNegative = 1e-5  # The highest learning rate. With `tuner_type: lora` the default is 1e-4.
    vit_lr: NonNegative | None = None  # The highest rate of a vision tower that is trained. Unset: `lr`.
    aligner_lr: NonNegative | None = None  # That of its projector. Unset: `lr`.
    min_lr: NonNegative = 0.0  # The rate at the end of the schedule.
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "cosine"
    """The schedule's shape."""
    lr_decay_iters: Noted[Count | None] = None
    """The schedule's length, after which the rate stays at `min_lr`. Unset: the run's steps."""
    lr_warmup_iters: Natural = 0  # Steps of linear warm-up.
    lr_warmup_fraction: Fraction | None = None  # The warm-up as a share of the schedule, instead.
    lr_warmup_init: NonNegative = 0.0  # The rate of the warm-up's first step.
    lr_wsd_decay_iters: Count | None = None  # The length of the final decay of `WSD`, which needs it.
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    """The shape of that decay."""
    weight_decay: NonNegative = 0.1  # AdamW's weight decay. Norm weights and biases get none.
    clip_grad: NonNegative = 1.0  # The largest gradient norm. 0 turns clipping off.
    adam_beta1: Fraction = 0.9  # The decay of Adam's mean gradient.
    adam_beta2: Fraction = 0.95  # The decay of Adam's mean squared gradient.
    adam_eps: Positive = 1e-8  # Added to Adam's denominator.
    optimizer_cpu_offload: MayChange[bool] = False
    """Keeps AdamW's state in host memory and updates there. A GPU then holds 6 bytes per parameter, not up to 18."""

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
    tuner_type: Literal["full", "lora"] = "full"  # Train all weights, or low-rank adapters.
    lora_rank: Count = 8  # The adapters' rank.
    lora_alpha: Positive = 32  # An adapter's output is scaled by this over the rank.
    lora_dropout: Fraction = 0.0  # Dropout on an adapter's input.
    target_modules: OneOrMore[str] = ("all-linear",)
    """`all-linear`, or linear layers by their full names, by the ends of those (`q_proj`), or by regular expressions.
    Megatron's `linear_qkv`, `linear_proj`, `linear_fc1` and `linear_fc2` work too."""
    target_regex: str | None = None  # In place of `target_modules`: the linear layers whose whole name it matches.
    target_parameters: OneOrMore[str] = ()  # The experts' weights that get adapters, such as `experts.down_proj`.
    modules_to_save: OneOrMore[str] = ()  # Modules that are trained whole, such as `norm`, `embed_tokens` or `lm_head`.
    merge_lora: MayChange[bool] = True  # Each save also writes a plain model, `checkpoint-STEP-merged`.

    @field_validator("target_modules")
    @classmethod
    def _unfused(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        fused = {
            "linear_qkv": ("q_proj", "k_proj", "v_proj"),
            "linear_proj": ("o_proj",),
            "linear_fc1": ("gate_proj", "up_proj"),
            "linear_fc2": ("down_proj",),
        }
        return tuple(part for name in names for part in fused.get(name, (name,)))

    @property
    def enabled(self) -> bool:
        return self.tuner_type == "lora"

    @property
    def keeps_base(self) -> bool:
        """With its adapters off, the model is the one that the run started from."""
        return self.enabled and not self.modules_to_save

    @property
    def beyond_linears(self) -> bool:
        """Which only transformers' layers and the built-in sampler can do."""
        return self.enabled and bool(self.target_parameters or self.modules_to_save)


class PagingSettings(Settings):
    """An `offload_*` switch that is unset is on for colocated roles on a GPU, and off otherwise."""

    offload_model: MayChange[bool | None] = None  # Moves the idle policy, critic and reference to host memory.
    offload_optimizer: MayChange[bool | None] = None  # Keeps the optimizer's state there between updates.
    offload_teacher_model: MayChange[bool | None] = None  # Moves the teacher role's idle models there.
    sleep_level: MayChange[Annotated[int, Field(ge=0, le=2)] | None] = None
    """What a colocated sampler gives up while idle. 1 frees its KV cache and moves its weights to the host. 2 drops the
    weights too. Unset: 1 on a GPU, else 0."""
    offload_bucket_mb: MayChange[Positive] = 256  # The size of a pinned host buffer, rounded down to a power of two.

    def resolve(self, colocated: bool, gpu: bool) -> Self:
        """With the defaults filled in. A sampler that has its own GPUs never sleeps."""
        on = colocated and gpu
        defaults = {"offload_model": on, "offload_optimizer": on, "offload_teacher_model": on, "sleep_level": int(on)}
        chosen = defaults | self.model_dump(exclude_none=True)
        return self.model_copy(update=chosen if colocated else chosen | {"sleep_level": 0})
