"""The memory that a run will need, from its config and its models' config.json. docs/memory.md gives the method."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from launchers.gpus import OVERHEAD, sizes_of
from launchers.workload import Workload
from suite.config.config import Config
from suite.config.online import GkdSettings
from suite.config.placement import Pool
from suite.config.sections import Layout
from suite.models.architecture import Architecture, Head
from suite.models.families import read_architecture
from suite.models.footprint import Footprint
from suite.models.hub import config_folder

GIB = 1 << 30
Models = Mapping[str, Architecture]

_ASSUMED_GPU = 80 * GIB  # bounds the KV cache where the type is unknown
_PREFILL_TOKENS = 16_384
_WEIGHTS_FILE = 2 * GIB


@dataclass(frozen=True)
class Part:
    """Tensors that the pager moves together."""

    size: float
    paged: bool
    kept: bool = True  # on the host, while it is off the device


class Rank:
    """The parts of one worker, and the most that its device holds in each phase."""

    def __init__(self, config: Config, models: Models, pool: Pool, stage: int) -> None:
        self._config, self._models, self._pool, self._stage = config, models, pool, stage
        self.gpu = on_gpus(config, pool)
        self.width = {"float32": 4, "bfloat16": 2, None: 2 if self.gpu else 4}[config.model.torch_dtype]
        self._paging = config.paging.resolve(colocated=len(pool.roles) > 1, gpu=self.gpu)
        self._work = Workload.of(config, models["policy"])
        self.parts: dict[str, Part] = {}
        self.staged = self.gathered = 0.0  # of a checkpoint, in host memory: on every rank, and further on rank 0
        self._loading = 0.0
        self._needs: list[tuple[str, tuple[str, ...], float]] = []  # a phase, its parts, and its further bytes
        if "teacher" in pool.roles:
            for name in config.algorithm.teachers:
                self._frozen(name, "teacher", self._paging.offload_teacher_model)
        if "train" in pool.roles:
            self._train_role()
        if "teacher" in pool.roles and getattr(config.algorithm, "seq_kd", False):
            self._sampler("teacher sampler", "teacher", bool(self._paging.offload_teacher_model), kept=True)
        if "rollout" in pool.roles:
            self._sampler("sampler", "policy", bool(self._paging.sleep_level), kept=self._paging.sleep_level == 1)
        if config.algorithm.samples and {"train", "rollout"} & set(pool.roles):
            self._publish()

    @property
    def phases(self) -> dict[str, float]:
        peaks = {"load": self._loading}
        for phase, parts, further in self._needs:
            peaks[phase] = max(peaks.get(phase, 0), self._resident(*parts) + further)
        return peaks

    @property
    def paged(self) -> float:
        return sum(part.size for part in self.parts.values() if part.paged and part.kept)

    @property
    def states(self) -> float:
        """The teacher's hidden states of one step, which wait in host memory."""
        config, work = self._config, self._work
        layout = config.pool_layout(self._pool)
        if not (isinstance(config.algorithm, GkdSettings) and layout and self._stage == layout.pp - 1):
            return 0
        tokens = work.completion if config.algorithm.rows == "prompt" else work.longest
        return work.sequences / layout.dp(self._pool.gpus) * tokens * self.width * self._models["teacher"].hidden

    def _resident(self, *needed: str) -> float:
        return sum(part.size for name, part in self.parts.items() if name in needed or not part.paged)

    def _load(self, parts: dict[str, Part], least: float = 0) -> None:
        """A model is whole on the device before any of it is paged."""
        self._loading = max(self._loading, self._resident() + max(least, sum(part.size for part in parts.values())))
        self.parts |= parts

    def _footprint(self, name: str, role: str, head: Head, trained: bool = False) -> Footprint:
        model, layout, lora = self._models[name], self._config.layout_of(role), self._config.lora
        layout = layout if name == "policy" else layout.for_another(model.experts > 0)
        return Footprint(
            model, self.width, self.gpu, layout, self._stage, head, lora if trained and lora.enabled else None
        )

    def _buckets(self, parameters: float) -> float:
        return min(2 * self._config.runtime.weight_bucket_bytes, 2 * self.width * parameters)

    def _frozen(self, name: str, role: str, paged: bool | None) -> None:
        model = self._footprint(name, role, "score" if name == "reward" else "lm")
        self._load({name: Part(self.width * model.parameters, bool(paged))})
        states = name == "reward" or isinstance(self._config.algorithm, GkdSettings)
        tokens, _ = self._work.microbatches(self._config, role, training=False)
        self._needs.append((name, (name,), model.inference(tokens, "hidden" if states else "logprobs")))

    def _train_role(self) -> None:
        config, paging = self._config, self._paging
        if "reference" in self._models:
            self._frozen("reference", "train", paging.offload_model)
        if "critic" in self._models:
            self._learner("critic", "score", "score")
        distils, labels = isinstance(config.algorithm, GkdSettings), config.algorithm.rows != "generative_reranker"
        reading = "divergence" if distils else "logprobs" if config.algorithm.head == "lm" and labels else "score"
        policy = self._learner("policy", config.algorithm.head, reading)
        if distils and policy.last:
            size = self.width * policy.words * self._models["teacher"].hidden
            self._load({"teacher head": Part(size, bool(paging.offload_model or paging.offload_teacher_model))})

    def _learner(self, name: str, head: Head, reading: str) -> Footprint:
        config, paging, width = self._config, self._paging, self.width
        model = self._footprint(name, "train", head, trained=True)
        gradients, optimizer = f"{name} gradients", f"{name} optimizer"
        state = (8 if width == 4 else 12) * model.optimized(self._pool.gpus)
        parts = {
            name: Part(width * model.parameters, bool(paging.offload_model)),
            gradients: Part(4 * model.trained, bool(paging.offload_model or paging.offload_optimizer), kept=False),
            optimizer: Part(state, bool(paging.offload_optimizer)),
        }
        self._load(parts, least=width * model.parameters + (4 + width) * model.trained)  # DDP copies the weights
        phase = "train" if name == "policy" else name
        also = ("teacher head",) if reading == "divergence" else ()
        tokens, count = self._work.microbatches(config, "train", training=True)
        inference = model.inference(self._work.microbatches(config, "train", training=False)[0], reading)
        self._needs += [
            (phase, (name, gradients, *also), model.training(tokens, count, self._work.shared, reading)),
            (phase, (name, *also), inference),
            ("update", (name, gradients, optimizer), 0),
            ("save", (name,), self._buckets(model.trained * model.layout.tp * model.layout.pp)),
        ]
        if name == "policy" and config.algorithm.uses_reference and "reference" not in self._models:
            self._needs.append(("reference", (name,), inference))
        if not config.run.no_save_optim:
            self._needs.append(("save", (optimizer,), 0))
            self.staged += state
        whole = width * Footprint(model.model, width, self.gpu, Layout(), head=head, lora=model.lora).trained
        self.gathered += getattr(config.run, "async_save", True) * whole + min(whole, _WEIGHTS_FILE)
        return model

    def _sampler(self, name: str, source: str, paged: bool, kept: bool) -> None:
        config, work, model = self._config, self._work, self._models[source]
        assert config.sampling
        vllm = config.vllm if source == "policy" and config.uses_vllm else None
        tp = config.replica_size if vllm else 1
        lora = config.lora if source == "policy" and config.lora.enabled and not vllm else None
        split = Layout(tensor_model_parallel_size=tp, expert_model_parallel_size=tp)
        whole = Footprint(model, self.width, self.gpu, split, lora=lora)
        self._load({name: Part(self.width * whole.parameters, paged, kept)})

        group = config.algorithm.samples_per_row
        samples = -(-work.sequences * config.algorithm.steps_per_batch * tp // self._pool.gpus)
        prompts = -(-samples // group)
        per_token = 2 * model.layers * max(1, model.kv_heads // tp) * model.head_dim * self.width
        wanted = per_token * (prompts * work.prompt + samples * work.completion)
        least = per_token * (work.prompt + min(samples, group) * work.completion)
        device = max(sizes_of(self._pool.slurm), default=_ASSUMED_GPU) if self.gpu else None
        free = 8 * GIB if device is None else device - OVERHEAD - self._resident(name)
        cache = max(least, min(wanted, (config.sampling.max_cache_tokens or 0) * per_token or free / 2))
        prefill = whole.inference(max(work.prompt, min(_PREFILL_TOKENS, prompts * work.prompt)), "hidden")
        working = max(prefill, 28 * samples * cache / wanted * whole.words)
        self.parts[f"{name} cache"] = Part(cache, paged or source == "teacher", kept=False)
        self._needs.append(("generate", (name, f"{name} cache"), working))

    def _publish(self) -> None:
        policy, layout = self._models["policy"], self._config.layout
        direct = {"train", "rollout"} <= set(self._pool.roles) and layout.tp == layout.pp == layout.ep == 1
        whole = Footprint(policy, self.width, self.gpu, Layout())
        self._needs.append(("publish", ("policy", "sampler"), 0 if direct else self._buckets(whole.parameters)))


def on_gpus(config: Config, pool: Pool) -> bool:
    return config.runtime.device != "cpu" and pool.slurm.gpu_type != "none"


def ranks(config: Config, models: Models, pool: Pool) -> list[Rank]:
    """One worker of each pipeline stage."""
    layout = config.pool_layout(pool)
    return [Rank(config, models, pool, stage) for stage in range(layout.pp if layout else 1)]


def device_peaks(workers: list[Rank]) -> dict[str, float]:
    """For each phase, the bytes of the tensors on the fullest device."""
    phases = [worker.phases for worker in workers]
    return {phase: max(own[phase] for own in phases) for phase in phases[0]}


def host_needs(config: Config, models: Models, pool: Pool, nodes: int) -> dict[str, float]:
    """What the fullest of the pool's nodes holds. Ranks fill the nodes in order, a pipeline stage after another."""
    stages, per_node = ranks(config, models, pool), pool.gpus // nodes
    workers = [stages[rank * len(stages) // pool.gpus] for rank in range(pool.gpus)]
    by_node = (
        dict(_node_needs(config, pool, workers[start : start + per_node], first=start == 0))
        for start in range(0, pool.gpus, per_node)
    )
    return {name: size for name, size in max(by_node, key=lambda needs: sum(needs.values())).items() if size}


def _node_needs(config: Config, pool: Pool, workers: list[Rank], first: bool) -> Iterator[tuple[str, float]]:
    gpu, vllm = workers[0].gpu, "rollout" in pool.roles and config.uses_vllm
    yield "workers", len(workers) * ((6 if gpu else 1) + 2 * vllm) * GIB
    yield "tensors", 0 if gpu else sum(max(worker.phases.values()) for worker in workers)
    yield "paging", sum(worker.paged for worker in workers)
    yield "saving", sum(worker.staged for worker in workers) + first * workers[0].gathered
    yield "teacher states", sum(worker.states for worker in workers)
    if first and pool.name == "train":
        rewards = len(config.rewards.reward_funcs) if config.rewards else 0
        if config.rewards and config.rewards.reward_workers is not None:
            rewards = min(rewards, config.rewards.reward_workers)
        yield "controller", (4 if gpu else 1) * GIB
        yield "rewards", rewards * GIB / (1 if gpu else 2)


def host_bytes(config: Config, pool: Pool, nodes: int) -> int:
    """What each of the pool's nodes needs."""
    models = {name: read_architecture(config_folder(source)) for name, source in config.models.items()}
    return round(sum(host_needs(config, models, pool, nodes).values()))
