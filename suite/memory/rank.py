"""One worker's parts, and which of them each phase needs on the device. It mirrors the roles and the pager."""

import math
from dataclasses import dataclass

from suite.config.config import Config
from suite.config.placement import Pool
from suite.config.sections import Layout
from suite.config.sharing import both_whole, packed_shapes, shares_weights
from suite.memory import sampling
from suite.memory.communicators import Models, allowance
from suite.memory.footprint import Footprint
from suite.memory.gpus import MARGIN, USABLE, sizes_of
from suite.memory.pinned import in_buckets, pinned, sleeping_vllm
from suite.memory.workload import Workload
from suite.models.architecture import Head
from suite.weights.adapters import choose_adapters
from suite.weights.dealing import SHARD_BYTES, writer_count

_ASSUMED_GPU = 80 * 10**9  # bounds the KV cache where the type is unknown


@dataclass(frozen=True)
class PartEstimate:
    """Tensors that the pager moves together."""

    size: float
    paged: bool
    kept: bool = True  # on the host, while it is off the device
    pinned: float | None = None  # what it then takes there, unless that follows from the pager's buckets


@dataclass(frozen=True)
class PassEstimate:
    """One model's pass over a step's batch."""

    phase: str
    model: Footprint
    reading: str  # what the head computes
    tokens: int  # of the largest microbatch
    training: bool = False


class RankEstimate:
    """The parts of one worker, and the most that its device holds in each phase."""

    def __init__(self, config: Config, models: Models, pool: Pool, stage: int, size: int) -> None:
        """`size` is the GPU's."""
        self._config, self._models, self._pool, self._stage, self.size = config, models, pool, stage, size
        self.gpu = on_gpus(config, pool)
        self.overhead = allowance(config, models, pool)
        self.width = {"float32": 4, "bfloat16": 2, None: 2 if self.gpu else 4}[config.model.torch_dtype]
        self._paging = config.paging.resolve(colocated=len(pool.roles) > 1, gpu=self.gpu)
        self._work = Workload.of(config, models["policy"])
        self.parts: dict[str, PartEstimate] = {}
        self.samplers: dict[str, sampling.Sampling] = {}
        self.sampler_models: dict[str, Footprint] = {}
        self.sampler_configs: dict[str, Config] = {}  # each has that model as its policy
        self.passes: list[PassEstimate] = []  # of one step
        self.host_optimizer = 0.0  # the state that never is on the device
        self._staged = 0.0  # the optimizer's share of a checkpoint, in host memory
        self._saved_weights: list[float] = []  # the bytes of each model that a checkpoint holds
        self.overfill = self._loading = 0.0
        self._needs: list[tuple[str, tuple[str, ...], float]] = []  # a phase, its parts, and its further bytes
        for name in config.teachers_in(pool):
            self._frozen(name, config.role_of(name), self._paging.offload_teacher_model)
        if "train" in pool.roles:
            self._train_role()
        for name, own in config.samplers_in(pool).items():
            if name == "policy":
                self._sampler("sampler", name, own, bool(self._paging.sleep_level), kept=self._paging.sleep_level == 1)
            else:
                self._sampler(f"{name} sampler", name, own, bool(self._paging.offload_teacher_model), kept=True)
        if config.algorithm.samples and not config.inference and {"train", "rollout"} & set(pool.roles):
            self._publish()

    @property
    def phases(self) -> dict[str, float]:
        peaks = {"load": self._loading}
        for phase, parts, further in self._needs:
            peaks[phase] = max(peaks.get(phase, 0), self._resident(*parts) + further)
        return peaks

    def working(self, phase: str) -> float:
        """A phase's own tensors, beside the parts."""
        return max(further for name, _, further in self._needs if name == phase)

    @property
    def peak(self) -> float:
        return max(self.phases.values())

    def needed(self, tensors: float) -> float:
        """The GPU memory that tensors of this size call for."""
        return tensors / USABLE + self.overhead

    def limit(self, phase: str) -> float:
        """The most that a phase may need. vLLM fills its share with cache, after measuring what else it needs."""
        config = self._config
        if phase == "generate" or len(self._pool.roles) == 1:
            for own in config.samplers_in(self._pool).values():
                if own.uses_vllm and own.sampling and not own.sampling.max_cache_tokens:
                    return self.size
        return (1 - MARGIN) * self.size

    @property
    def excess(self) -> dict[str, float]:
        """By how much each phase needs more than its limit."""
        return {phase: self.needed(peak) - self.limit(phase) for phase, peak in self.phases.items()}

    @property
    def fits(self) -> bool:
        return max(self.excess.values()) <= 1 and self.overfill <= 1

    @property
    def paged(self) -> float:
        return sum(part.size for part in self._on_host)

    @property
    def pinned(self) -> float:
        """What the paged parts take in pinned buffers."""
        bucket = self._paging.offload_bucket_mb * 2**20
        return sum(part.pinned or in_buckets(part.size, bucket) for part in self._on_host)

    @property
    def _on_host(self) -> list[PartEstimate]:
        return [part for part in self.parts.values() if part.paged and part.kept]

    @property
    def states(self) -> float:
        """The teacher's hidden states of the batches under way, which wait in host memory."""
        config, work = self._config, self._work
        layout = config.pool_layout(self._pool)
        if not (config.algorithm.needs_teacher_states and layout and self._stage == layout.pp - 1):
            return 0
        tokens = work.completion if config.algorithm.rows == "prompt" else work.longest
        size = tokens * self.width * max(self._models[name].hidden for name in config.algorithm.teachers)
        # One rank of each replica has them, in a buffer for each sequence.
        sequences = work.sequences * (1 + config.batches_ahead) / (self._pool.gpus // layout.pp)
        return sequences * (pinned(size) if self.gpu else size)

    @property
    def trained_bytes(self) -> float:
        """Of the whole policy's weights that training changes."""
        lora = self._config.lora if self._config.lora.enabled else None
        return self.width * Footprint(self._models["policy"], self.width, self.gpu, Layout(), lora=lora).trained

    def saving(self, rank: int) -> float:
        """The host memory that a checkpoint takes on this rank of the pool."""
        size, gpus = self._staged, self._pool.gpus
        for whole in self._saved_weights:
            writers = 1 if self._config.lora.enabled else writer_count(whole, gpus)
            if rank in (writer * gpus // writers for writer in range(writers)):
                share = whole / writers
                # A copy of all its files, or of one at a time; and as much again, to join weights in and to spare.
                size += 2 * (share if self._config.run.async_save else min(share, SHARD_BYTES))
        return size

    def _resident(self, *needed: str) -> float:
        return sum(part.size for name, part in self.parts.items() if name in needed or not part.paged)

    def _load(self, parts: dict[str, PartEstimate], least: float = 0) -> None:
        """A model is whole on the device before any of it is paged."""
        self._loading = max(self._loading, self._resident() + max(least, sum(part.size for part in parts.values())))
        self.parts |= parts

    def _footprint(self, name: str, role: str, head: Head, trained: bool = False) -> Footprint:
        model, layout = self._models[name], self._config.layout_of(role)
        lora = self._config.lora if trained and self._config.lora.enabled else None
        layout = layout if name == "policy" else layout.for_another(model.experts > 0)
        rows = self._work.scored, self._work.shared, self._work.longest
        return Footprint(model, self.width, self.gpu, layout, self._stage, head, lora, *rows)

    def _buckets(self, parameters: float) -> float:
        return min(2 * self._config.runtime.weight_bucket_bytes, 2 * self.width * parameters)

    def _frozen(self, name: str, role: str, paged: bool | None) -> None:
        model = self._footprint(name, role, "score" if name == "reward" else "lm")
        self._load({name: PartEstimate(self.width * model.parameters, bool(paged))})
        states = name == "reward" or self._config.algorithm.needs_teacher_states
        tokens, _ = self._work.microbatches(self._config, role, training=False)
        reading = "hidden" if states else "logprobs"
        self._needs.append((name, (name,), model.inference(tokens, reading)))
        self.passes.append(PassEstimate(name, model, reading, tokens))

    def _train_role(self) -> None:
        config, paging = self._config, self._paging
        if "reference" in self._models:
            self._frozen("reference", "train", paging.offload_model)
            if config.algorithm.reference_sync:
                self._saved_weights.append(self.width * self._models["reference"].parameters)
        if "critic" in self._models:
            self._learner("critic", "score", "score")
        distils = config.algorithm.needs_teacher_states
        reading = "divergence" if distils else "logprobs" if config.algorithm.reads_vocabulary else "score"
        policy = self._learner("policy", config.algorithm.head, reading)
        if distils and policy.last:
            size = self.width * policy.words * sum(self._models[name].hidden for name in config.algorithm.teachers)
            self._load({"teacher head": PartEstimate(size, bool(paging.offload_model or paging.offload_teacher_model))})

    def _learner(self, name: str, head: Head, reading: str) -> Footprint:
        config, paging, width = self._config, self._paging, self.width
        model = self._footprint(name, "train", head, trained=True)
        if config.inference:
            self._load({name: PartEstimate(width * model.parameters, bool(paging.offload_model))})
            tokens, _ = self._work.microbatches(config, "train", training=False)
            self._needs.append(("validate", (name,), model.inference(tokens, reading)))
            return model
        gradients, optimizer = f"{name} gradients", f"{name} optimizer"
        state = (8 if width == 4 else 12) * model.optimized(self._pool.gpus)
        moments = 8 * model.optimized(self._pool.gpus)
        frozen = width * (model.parameters - model.trained)
        on_host = config.optimizer.optimizer_cpu_offload
        if on_host:
            self.host_optimizer += 12 * model.optimized(self._pool.gpus)

        def in_two(size: float, first: float, paged: bool | None) -> PartEstimate:
            """The pager holds it as two parts."""
            pinned = sum(in_buckets(each, paging.offload_bucket_mb * 2**20) for each in (first, size - first))
            return PartEstimate(size, bool(paged), pinned=pinned)

        parts = {
            name: in_two(width * model.parameters, frozen, paging.offload_model),
            gradients: PartEstimate(
                4 * model.trained, bool(paging.offload_model or paging.offload_optimizer), kept=False
            ),
        }
        if not on_host:
            parts[optimizer] = in_two(state, moments, paging.offload_optimizer)
        self._load(parts, least=width * model.parameters + (4 + width) * model.trained)  # DDP copies the weights
        phase = "train" if name == "policy" else name
        also = ("teacher head",) if reading == "divergence" else ()
        tokens, count = self._work.microbatches(config, "train", training=True)
        inference_tokens, _ = self._work.microbatches(config, "train", training=False)
        inference = model.inference(inference_tokens, reading)
        self._needs += [
            (phase, (name, gradients, *also), model.training(tokens, count, reading)),
            (phase, (name, *also), inference),
            ("update", (name, gradients, optimizer), 0),
            ("save", (name,), self._buckets(model.trained * model.layout.tp * model.layout.pp)),
        ]
        if name == "policy" and config.algorithm.uses_reference and "reference" not in self._models:
            self._needs.append(("reference", (name,), inference))
            self.passes.append(PassEstimate("reference", model, reading, inference_tokens))
        if name == "critic":  # for the values that give the advantages
            self.passes.append(PassEstimate(phase, model, reading, inference_tokens))
        self.passes.append(PassEstimate(phase, model, reading, tokens, training=True))
        if not config.run.no_save_optim:
            self._needs.append(("save", (optimizer,), 0))
            if config.run.async_save or not on_host:  # state on the host is copied only to let training go on
                self._staged += state
        unsplit = Footprint(model.model, width, self.gpu, Layout(), head=head, lora=model.lora)
        self._saved_weights.append(width * unsplit.trained)
        return model

    def _sampler(self, name: str, source: str, config: Config, paged: bool, kept: bool) -> None:
        """`config` has the model `source` as its policy."""
        with_vllm = config.uses_vllm
        tp = config.replica_size if with_vllm else 1
        split = Layout(tensor_model_parallel_size=tp, expert_model_parallel_size=tp)
        lora = config.lora if source == "policy" and config.lora.enabled else None
        model = Footprint(self._models[source], self.width, self.gpu, split, lora=lora, longest=self._work.longest)
        borrowed = ["policy"] if source == "policy" and shares_weights(config) else []
        weights, resident = 0 if borrowed else self.width * model.parameters, self._resident(*borrowed)
        if with_vllm:
            others = self._resident(*self.parts)
            found = sampling.vllm(config, self._work, model, self.size, self.overhead, resident, others)
        else:
            free = self.size - self.overhead - resident - weights
            found = sampling.built_in(config, self._work, model, self._pool.gpus, free)
        self._load({name: PartEstimate(weights, paged, kept, sleeping_vllm(model) if with_vllm else None)})
        self.samplers[name] = found
        self.sampler_models[name], self.sampler_configs[name] = model, config
        self.parts[f"{name} cache"] = PartEstimate(found.cache, paged or not with_vllm, kept=False)
        self._needs.append(("generate", (name, f"{name} cache", *borrowed), found.working))
        self.overfill = max(self.overfill, found.overfill)

    def _publish(self) -> None:
        """Between a whole policy and the built-in sampler, weights move in place, but for small ones between pools."""
        config, model = self._config, self._models["policy"]
        if not both_whole(config) or config.has_failover(config.pool("rollout")):
            packed = model.parameters
        elif {"train", "rollout"} <= set(self._pool.roles):
            packed = 0
        else:
            adapters = choose_adapters(config.lora, model)
            shapes = model.shapes() | (adapters.shapes() if adapters else {})
            packed = sum(map(math.prod, packed_shapes(shapes, self.width, config.runtime.weight_bucket_bytes).values()))
        self._needs.append(("publish", ("policy", "sampler"), self._buckets(packed)))


def on_gpus(config: Config, pool: Pool) -> bool:
    return config.runtime.device != "cpu" and pool.slurm.gpu_type != "none"


def ranks(config: Config, models: Models, pool: Pool, size: int | None = None) -> list[RankEstimate]:
    """One worker of each pipeline stage, on GPUs of `size` or else of the pool's type."""
    layout, size = config.pool_layout(pool), size or min(sizes_of(pool.slurm), default=_ASSUMED_GPU)
    return [RankEstimate(config, models, pool, stage, size) for stage in range(layout.pp if layout else 1)]


def device_peaks(workers: list[RankEstimate]) -> dict[str, float]:
    """For each phase, the bytes of the tensors on the fullest device."""
    phases = [worker.phases for worker in workers]
    return {phase: max(own[phase] for own in phases) for phase in phases[0]}
