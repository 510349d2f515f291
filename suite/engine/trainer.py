"""Training a Model with Megatron's DDP and distributed optimizer, which is made to use torch's fused AdamW."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamWithNamePredicate
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from suite.common.phases import own_work_done
from suite.config.sections import OptimizerSettings
from suite.engine import megatron_fixes
from suite.engine.gradients import accumulate_in_place, sum_partial_gradients
from suite.engine.host_adamw import HostAdamW
from suite.engine.model import Model
from suite.engine.passes import TeacherOutputs, run_pass
from suite.models.tower import Tower
from suite.rpc.messages import Forward, Forwarded

_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|[._]norm(\.|$)", re.IGNORECASE)  # as in transformers' Trainer


@dataclass(frozen=True, eq=False)
class OptimizerShard:
    """The stretch of a flattened parameter that this data-parallel rank optimises."""

    parameter: Tensor
    span: range
    main: Tensor  # float32: a copy, or a view of the parameter when that is float32 and is updated on the device
    state: dict[str, Tensor]  # AdamW's

    @property
    def gradient(self) -> Tensor:
        return self.parameter.main_grad.view(-1)[self.span.start : self.span.stop]  # type: ignore[attr-defined]

    @property
    def has_copy(self) -> bool:
        """Whether the main weights hold more than the parameter does."""
        return self.parameter.dtype != torch.float32


class Trainer:
    def __init__(self, model: Model, settings: OptimizerSettings, steps: int, seed: int, balance: float) -> None:
        """Load the model first: the main weights are copied from it here."""
        self.model, self._settings, self._seed, self._balance = model, settings, seed, balance
        self._ddp = _wrap(model)
        self._optimizer = get_megatron_optimizer(
            _optimizer_config(model, settings), self._ddp, config_overrides=_overrides(model, settings)
        )
        self._parts = [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            groups = part.optimizer.param_groups
            if settings.optimizer_cpu_offload:
                part.optimizer = HostAdamW(groups, settings, model.device)
            else:
                part.optimizer = _fused_adamw(groups, settings)
        self.shards = [shard for part in self._parts for shard in _shards(part)]
        self._on_device = [] if settings.optimizer_cpu_offload else self.shards
        duplicates = {piece.tensor for piece in model.pieces if piece.duplicate}
        self._counted = [shard.gradient for shard in self.shards if shard.parameter not in duplicates]
        self._groups = [group for part in self._parts for group in part.optimizer.param_groups]
        self._schedule = _schedule(self._groups, settings, steps)
        megatron_fixes.gather_parameters_once(self._parts)
        self._gather_pending = False

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for ddp in self._ddp for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers)]

    def main_weights(self) -> list[Tensor]:
        """Those on the device, as are the `moments`."""
        return [shard.main for shard in self._on_device if shard.has_copy]

    def moments(self) -> list[Tensor]:
        return [shard.state[name] for shard in self._on_device for name in ("exp_avg", "exp_avg_sq")]

    def seed_dropout(self, step: int | None) -> None:
        if step and self.model.adapters and self.model.adapters.dropout:
            replica = mpu.get_data_parallel_rank(with_context_parallel=True)
            seed = hash((self._seed, step, replica, mpu.get_pipeline_model_parallel_rank()))
            tensor_parallel.model_parallel_cuda_manual_seed(seed % 2**31)

    def backward(self, command: Forward[Any], teacher_outputs: TeacherOutputs | None) -> Forwarded:
        """Leave the step's gradients, summed over all ranks, in the buffers."""
        self.seed_dropout(command.step)
        self._optimizer.zero_grad()
        for ddp in self._ddp:
            ddp.zero_grad_buffer()
        return run_pass(self.model, command, teacher_outputs, self._ddp, self._balance)

    @torch.no_grad()
    def update(self, step: int) -> tuple[float, float]:
        """Apply the gradients, unless they are not finite. Return their norm and the learning rate."""
        self._schedule.num_steps = step - 1
        self._schedule.step(0)
        self._optimizer.prepare_grads()
        norm = self._gradient_norm()
        limit = self._settings.clip_grad or float("inf")
        for part in self._parts:  # the fused kernel divides and skips by these two, with no pass of its own
            part.optimizer.grad_scale = ((norm + 1e-6) / limit).clamp(min=1.0)
            part.optimizer.found_inf = (~norm.isfinite()).float()
        self._optimizer.step_with_ready_grads()
        self._gather_pending = self.model.layout.overlap_param_gather
        return norm.item(), self._schedule.get_lr({})

    @torch.no_grad()
    def settle(self) -> None:
        """Finish an overlapped parameter gather. Until then, the weights are current only in this rank's shard."""
        if self._gather_pending:
            for ddp in self._ddp:
                ddp.start_param_sync(force_sync=True)
            self._gather_pending = False

    def _gradient_norm(self) -> Tensor:
        """Megatron's own needs Transformer Engine, or else waits for the device once per parameter."""
        squares = torch.zeros((), device=self.model.device.handle)
        if self._counted:
            squares += torch.stack([gradient @ gradient for gradient in self._counted]).sum()
        dist.all_reduce(squares)
        return squares.sqrt()


def _wrap(model: Model) -> list[Any]:
    layout, config = model.layout, model.config
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=layout.overlap_grad_reduce or layout.overlap_param_gather,
        overlap_param_gather=layout.overlap_param_gather,
    )
    wrapped = [DistributedDataParallel(config, settings, chunk) for chunk in model.chunks]
    accumulate_in_place(wrapped)
    if settings.overlap_grad_reduce:
        config.no_sync_func = [ddp.no_sync for ddp in wrapped] if layout.vpp > 1 else wrapped[0].no_sync
    config.finalize_model_grads_func = _reduce_gradients
    return wrapped


def _reduce_gradients(chunks: list[Any], _: Any, **options: Any) -> None:
    own_work_done()
    finalize_model_grads(chunks, None, **options)
    sum_partial_gradients(chunks)


def _optimizer_config(model: Model, settings: OptimizerSettings) -> OptimizerConfig:
    config = OptimizerConfig(
        lr=settings.lr,
        min_lr=settings.min_lr,
        bf16=model.config.bf16,
        params_dtype=model.dtype,
        use_distributed_optimizer=True,
        overlap_param_gather=model.layout.overlap_param_gather,
    )
    # With this, Megatron makes no main weights on the device. It gives the inner optimizer views of the parameters,
    # each with its `decoupled_grad`. The public switch for that demands Transformer Engine or Megatron's own offload.
    config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = settings.optimizer_cpu_offload
    return config


def _overrides(model: Model, settings: OptimizerSettings) -> dict[ParamKey, dict[str, float]]:
    overrides = {ParamKey(with_name_predicate=ParamWithNamePredicate("spared", _spared)): {"wd_mult": 0.0}}
    for part, lr in (("vit", settings.vit_lr), ("aligner", settings.aligner_lr)):
        if lr is not None and (tower := model.architecture.tower):
            within = ParamWithNamePredicate(part, functools.partial(_is_in_part, tower, part))
            overrides[ParamKey(with_name_predicate=within)] = {"max_lr": lr, "min_lr": settings.scaled_to(lr).min_lr}
    return overrides


def _is_in_part(tower: Tower, part: str, _: Tensor, name: str) -> bool:
    return tower.part_of(name.partition(".stage.model.")[2]) == part


def _spared(parameter: Tensor, name: str) -> bool:
    """From weight decay. Megatron's own rule would miss the biases and norms that are stacked by expert or by head."""
    return parameter.dim() <= 1 or bool(_BIAS_OR_NORM.search(name))


def _fused_adamw(groups: list[dict[str, Any]], settings: OptimizerSettings) -> torch.optim.AdamW:
    """The same optimizer whether or not Transformer Engine or Apex is installed, with its state allocated now."""
    betas = settings.adam_beta1, settings.adam_beta2
    # The constructor refuses float32 shards, which are views of the parameters.
    adamw = torch.optim.AdamW([torch.zeros(1)], betas=betas, eps=settings.adam_eps, fused=True)
    adamw.param_groups = [group | adamw.defaults for group in groups]
    for group in groups:
        for main in group["params"]:
            zeros = main.detach().new_zeros
            adamw.state[main] = {"step": zeros(()), "exp_avg": zeros(len(main)), "exp_avg_sq": zeros(len(main))}
    return adamw


def _shards(part: Any) -> Iterator[OptimizerShard]:
    """Megatron's map from a parameter to its place in a group is wrong where the group has two dtypes."""
    parameters = itertools.chain(*part.model_float16_groups, *part.model_fp32_groups)
    if isinstance(part.optimizer, HostAdamW):
        views = itertools.chain(*part.shard_float16_groups, *part.shard_fp32_groups)
        shards = [part.optimizer.mains[view] for view in views]
    else:
        shards = list(itertools.chain(*part.shard_fp32_from_float16_groups, *part.shard_fp32_groups))
    mains = dict(zip(parameters, shards, strict=True))
    for parameter in part.model_param_group_index_map:
        span = part._get_model_param_range_map(parameter)["param"]
        main = mains[parameter]
        yield OptimizerShard(parameter, range(span.start, span.end), main, part.optimizer.state[main])


def _schedule(groups: list[dict[str, Any]], settings: OptimizerSettings, steps: int) -> OptimizerParamScheduler:
    """It is needed at a constant rate too: only the scheduler spares norms and biases from weight decay."""
    length = settings.lr_decay_iters or steps
    warmup = settings.lr_warmup_iters or (settings.lr_warmup_fraction or 0) * length
    return OptimizerParamScheduler(
        SimpleNamespace(param_groups=groups),
        init_lr=settings.lr_warmup_init,
        max_lr=settings.lr,
        min_lr=settings.min_lr,
        lr_warmup_steps=warmup,
        lr_decay_steps=max(length, int(warmup) + 1),
        lr_decay_style=settings.lr_decay_style,
        wsd_decay_steps=settings.lr_wsd_decay_iters,
        lr_wsd_decay_style=settings.lr_wsd_decay_style,
        start_wd=settings.weight_decay,
        end_wd=settings.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
