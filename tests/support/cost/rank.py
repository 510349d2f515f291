"""One rank of a pool: its real roles, over torch's fake process group, given the fullest microbatches of a config."""

import contextlib
import gc
from datetime import timedelta
from unittest import mock

import numpy as np
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from suite.batch.groups import Branch, Group, branches, scored_tokens
from suite.batch.microbatch import lay_out
from suite.common.errors import ConfigError
from suite.device.device import Device
from suite.device.flops import attended, pass_flops
from suite.device.pager import Pager
from suite.losses.distillation import DistillationLoss
from suite.losses.likelihood import CrossEntropy
from suite.losses.loss import HeadSpec
from suite.losses.policy import ClippedPolicyLoss
from suite.memory.workload import Workload
from suite.models.hub import config_folder
from suite.models.traced import TracedArchitecture
from suite.rpc.messages import Forward, Load, MicrobatchInput
from tests.support.cost import meta_gpu
from tests.support.cost.report import summarize

RECIPES = ("sft", "pretrain", "grpo", "gkd")


def measure(config, models, pool, stage=0, microbatches=None):
    """The bytes of the rank's parts, and the counts of each phase. `microbatches` is how many of a step's to run."""
    if config.algorithm.recipe not in RECIPES:
        raise ConfigError(f"`recipe: {config.algorithm.recipe}` has no stand-in batch. Use {', '.join(RECIPES)}.")
    layout = config.pool_layout(pool)
    if not 0 <= stage < layout.pp:
        raise ConfigError(f"the {pool.name} pool has no pipeline stage {stage}. Its last is {layout.pp - 1}.")
    if microbatches is not None and (microbatches < 1 or microbatches % layout.pp):
        raise ConfigError(f"cannot run {microbatches} microbatches. Give a positive multiple of {layout.pp}.")
    gpu = meta_gpu.install()
    gc.collect()  # an earlier rank's tensors
    with gpu, _world(config, models, pool, stage):
        rank = _Rank(gpu, config, models, pool, microbatches)
        return {"parts": {part.name: part.size for part in rank.pager.parts if part.size}, "phases": rank.step()}


@contextlib.contextmanager
def _world(config, models, pool, stage):
    from megatron.core import parallel_state

    from suite.engine import decoder

    layout = config.pool_layout(pool)
    if "train" not in pool.roles:
        layout = layout.for_another(any(models[name].experts for name in config.algorithm.teachers))
    rank = stage * pool.gpus // layout.pp + (layout.cp - 1) * layout.tp  # the row's last stretch has no prompt in it
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=pool.gpus)
    try:
        decoder.initialize(layout, timedelta(minutes=1))
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


class _Rank:
    def __init__(self, gpu, config, models, pool, microbatches):
        from suite.engine.model import Model
        from suite.engine.roles import TeacherRole, TrainRole

        self._gpu, self._config, self._models, self._microbatches = gpu, config, models, microbatches
        self._work = Workload.of(config, models["policy"])
        self._before = gpu.ledger.live
        device = Device(meta_gpu.META, gpu=False)
        self.pager = Pager(device, int(config.paging.offload_bucket_mb * 2**20))
        folders = {name: str(config_folder(source)) for name, source in config.models.items()}
        load = Load(folders, min(model.vocab for model in models.values()), None, steps=1, stop_tokens=())
        shared = config, load, device, self.pager, config.paging.resolve(colocated=len(pool.roles) > 1, gpu=True)
        self._built = []  # the models, in the order of their loading
        without_files = mock.patch.object(Model, "load", lambda model, *_, **__: self._built.append(model))
        with without_files, _placeholders_uncounted(gpu, models):
            self._teacher = TeacherRole(*shared, pool) if "teacher" in pool.roles else None
            self._train = TrainRole(*shared) if "train" in pool.roles else None

    def step(self):
        algorithm, phases = self._config.algorithm, {}
        if self._teacher and "teacher" in algorithm.teachers:
            head = HeadSpec("hidden" if algorithm.needs_teacher_states else "logprobs")
            phases["teacher"] = self._run(self._teacher, "teacher", head)
        if self._train and algorithm.uses_reference:
            phases["reference"] = self._run(self._train, "reference", HeadSpec())
        if self._train:
            loss = _loss(algorithm)
            phases["train"] = self._run(self._train, "policy", loss.head_spec, loss)
        return phases

    def _run(self, role, name, head, loss=None):
        config, ledger = self._config, self._gpu.ledger
        role_name, training = "teacher" if name == "teacher" else "train", loss is not None
        layout, architecture = config.layout_of(role_name), self._models.get(name, self._models["policy"])
        tokens, in_a_step = self._work.microbatches(config, role_name, training)
        to_fill_the_pipeline = 2 * layout.pp if layout.vpp > 1 else max(2, layout.pp)
        count = self._microbatches or min(in_a_step, to_fill_the_pipeline)
        groups = _fullest_microbatch(self._work, config.algorithm.samples_per_row, tokens)
        inputs = self._inputs(groups, count, loss)
        command = Forward(name, inputs, head, loss, step=1 if training else None)

        split = layout.cp * (layout.tp if layout.sequence_parallel or architecture.experts else 1)
        batch = lay_out(groups, "scored", split)
        self._gpu.received_shape = (len(batch.tokens) // split, 1, architecture.hidden)
        ledger.reset()
        with self._marking_microbatches() as resident:
            role.forward(command)
        gc.collect()

        lora = config.lora.enabled and role_name == "train"
        flops = pass_flops(architecture, batch, head.kind != "hidden", training, lora)
        return {
            "tokens": batch.real_tokens,
            "scored_tokens": len(batch.reads),
            "attended_pairs": attended(batch, None),
            "microbatches_run": count,
            "microbatches_in_a_step": in_a_step,
            "peak_bytes": max(ledger.peaks.values()) - self._before,
            "activation_bytes": ledger.peaks["microbatches"] - self._before - resident[0],
            "kept_bytes": ledger.live - self._before - self._resident(),
        } | summarize(ledger, count, in_a_step, flops / (layout.tp * layout.cp * layout.pp))

    def _inputs(self, groups, count, loss):
        sequences, targets = branches(groups), {}
        if isinstance(loss, ClippedPolicyLoss):
            names = ["advantages", "sampler", *(["reference"] if loss.beta else [])]
            targets = dict.fromkeys(names, np.zeros(scored_tokens(groups), np.float32))
        places = np.arange(count * len(sequences)).reshape(count, -1).tolist()
        if isinstance(loss, DistillationLoss) and (held := self._train.teacher_outputs.heads.get("teacher")):
            head = held.weight
            states = [head.new_empty(int(each.scored.sum()), head.size(1), device="cpu") for each in sequences]
            self._train.teacher_outputs.states |= enumerate(states * count)
        return [MicrobatchInput(groups, own, targets) for own in places]

    def _resident(self):
        return sum(part.device_bytes for part in self.pager.parts)

    @contextlib.contextmanager
    def _marking_microbatches(self):
        """They last from the first forward pass to the reduction of gradients. Gives the parts' bytes meanwhile."""
        ledger, resident = self._gpu.ledger, []

        def mark(owner, name, section):
            original = getattr(owner, name)

            def marked(*args, **kwargs):
                ledger.section = section
                resident.append(self._resident())
                return original(*args, **kwargs)

            return mock.patch.object(owner, name, marked)

        with contextlib.ExitStack() as undo:
            for model in self._built:  # Megatron's schedules call these two
                undo.enter_context(mark(model.chunks[0], "set_input_tensor", "microbatches"))
                if model.config.finalize_model_grads_func:
                    undo.enter_context(mark(model.config, "finalize_model_grads_func", "once"))
            yield resident


def _placeholders_uncounted(gpu, models):
    """A hosted model is first built whole on the meta device, which takes no memory on a real GPU either."""
    if not any(isinstance(model, TracedArchitecture) for model in models.values()):
        return contextlib.nullcontext()
    from suite.engine import hosted_chunk

    return mock.patch.object(hosted_chunk, "meta_model", gpu.uncounted()(hosted_chunk.meta_model))


def _loss(algorithm):
    if algorithm.recipe == "grpo":
        return ClippedPolicyLoss(temperature=1.0, low=0.8, high=1.2, beta=algorithm.beta)
    if algorithm.recipe == "gkd":
        return DistillationLoss(algorithm.beta, 1.0, algorithm.gkd_logits_topk, 0.0)
    return CrossEntropy()


def _fullest_microbatch(work, group_size, tokens):
    """Sequences of the greatest length, with the last one cut to fill the budget."""
    random, groups = np.random.default_rng(0), []
    prompt, longest = (work.prompt, work.completion) if work.completion else (1, work.prompt - 1)
    while tokens > prompt + 1:
        tokens -= prompt
        tails = []
        while tokens > 1 and len(tails) < group_size:
            size = min(longest, tokens)
            tails.append(Branch(random.integers(100, size=size, dtype=np.int32), np.ones(size, bool)))
            tokens -= size
        groups.append(Group(random.integers(100, size=prompt, dtype=np.int32), tails))
    return groups
