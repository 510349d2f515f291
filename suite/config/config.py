"""A whole run's settings."""

import math
import re
from typing import Any

from pydantic import Field

from suite.batch.order import RowOrder
from suite.common.secrets import HIDDEN
from suite.config.data import DataSettings
from suite.config.inference import Inference
from suite.config.judge import JudgeSettings
from suite.config.layouts import nodes_for
from suite.config.method import MethodSettings
from suite.config.online import ONLY_SAMPLING, Algorithm
from suite.config.placement import Pool
from suite.config.rewards import RewardSettings
from suite.config.sampling import SamplingSettings
from suite.config.sections import (
    BatchSettings,
    Layout,
    LoraSettings,
    ModelSettings,
    OptimizerSettings,
    PagingSettings,
    RunSettings,
    RuntimeSettings,
    TeacherSettings,
)
from suite.config.settings import Settings
from suite.config.tracking import TrackingSettings
from suite.config.validation import ValidationSettings
from suite.config.vllm import VllmSettings
from suite.models.hub import at_revision

_BETTER_WHEN_LOWER = (
    *("loss", "kl", "teacher_kl", "divergence", "truncated_share"),
    *("tool_errors", "tool_timeouts", "malformed_calls", "max_turns_share", "failed_share"),
)


class Config(Settings):
    name: str  # the file, for messages
    notices: tuple[str, ...]
    pools: tuple[Pool, ...]  # the train pool comes first
    inference: Inference | None = None  # for `eval` and `generate`, which may have no train pool
    commits: dict[str, str] = {}  # noqa: RUF012 - of the models from the hub, once the run has pinned them
    stand_ins: dict[str, str] = {}  # noqa: RUF012 - by key, the RUN:best or RUN:last that its model stands in for

    algorithm: Algorithm  # told apart by `recipe`
    run: RunSettings
    runtime: RuntimeSettings
    data: DataSettings
    model: ModelSettings
    layout: Layout
    batch: BatchSettings
    optimizer: OptimizerSettings
    lora: LoraSettings
    paging: PagingSettings
    tracking: TrackingSettings
    method: MethodSettings = Field(default_factory=MethodSettings)
    sampling: SamplingSettings | None = None
    validation: ValidationSettings | None = None
    vllm: VllmSettings | None = None
    rewards: RewardSettings | None = None
    teacher: TeacherSettings | None = None
    named_teachers: dict[str, TeacherSettings] = {}  # noqa: RUF012 - by role, those of `teachers` that have one
    judge: JudgeSettings | None = None

    def pool(self, role: str) -> Pool:
        return next(pool for pool in self.pools if role in pool.roles)

    @property
    def has_trainer(self) -> bool:
        return "train" in self.pools[0].roles

    def role_of(self, part: str) -> str:
        """The role that holds one of the run's `models`, for its passes on Megatron or, as the judge, to sample."""
        if part == "judge" or part in self.named_teachers:
            return part
        return "teacher" if part in self.algorithm.teachers else "train"

    def teachers_in(self, pool: Pool) -> list[str]:
        """By their parts in the run, with the reward model."""
        return [part for part in self.algorithm.teachers if self.role_of(part) in pool.roles]

    def teacher_settings(self, role: str) -> TeacherSettings | None:
        return self.teacher if role == "teacher" else self.named_teachers.get(role)

    def layout_of(self, role: str) -> Layout:
        """Megatron's groups are global, so a pool has one layout: the trainer's, or that of its first teacher."""
        if role == "train":  # `generate` has no such pool
            return self.layout
        pool = self.pool(role)
        own = (self.teacher_settings(each) for each in pool.roles if pool.name != "train")
        return next(filter(None, own), self.layout)

    def pool_layout(self, pool: Pool) -> Layout | None:
        """None for a pool that only samples."""
        return None if set(pool.roles) <= {"rollout", "judge"} else self.layout_of(pool.name)

    def node_counts(self, pool: Pool) -> list[int]:
        layout = self.pool_layout(pool)
        return nodes_for(pool, together=math.lcm(layout.tp if layout else 1, self.replica_size_in(pool)))

    def has_failover(self, pool: Pool) -> bool:
        """Whether each of its replicas is started on its own, and may fail alone."""
        return pool.roles in (("rollout",), ("judge",)) and self.runtime.replica_failover

    def samplers_in(self, pool: Pool) -> dict[str, "Config"]:
        """The models that generate there, each with a config that has it as the policy and its role as `rollout`."""
        found = {}
        for part in self.teachers_in(pool) if self.algorithm.teacher_samples else ():
            settings = self.teacher_settings(self.role_of(part))
            assert settings and self.sampling
            size = settings.seq_kd_tensor_parallel_size
            vllm = VllmSettings(use_vllm=size > 1, vllm_tensor_parallel_size=size)
            found[part] = self._generating(part, vllm, self.sampling.model_copy(update={"moe_routing_replay": False}))
        if self.judge and "judge" in pool.roles:
            lengths = self.judge.model_dump(include={"max_completion_length", "max_cache_tokens"})
            vllm = VllmSettings(**self.judge.model_dump(include=set(VllmSettings.model_fields)))
            found["judge"] = self._generating("judge", vllm, SamplingSettings(moe_routing_replay=False, **lengths))
        return found | ({"policy": self} if "rollout" in pool.roles else {})

    def _generating(self, part: str, vllm: VllmSettings, sampling: SamplingSettings) -> "Config":
        pool = self.pool(role := self.role_of(part))
        roles = ("rollout", *("other" for each in pool.roles if each != role))
        if part != "judge":
            roles += ("other",)  # it shares its GPUs with its own copy on Megatron
        changes = {
            "pools": (pool.model_copy(update={"roles": roles}),),
            "inference": Inference(command="generate", output=self.run.output_dir),
            "algorithm": ONLY_SAMPLING,
            "model": self.model.model_copy(update={"model": self.model_sources[part], "model_revision": None}),
            "lora": LoraSettings(),
            "named_teachers": {},
        }
        return self.model_copy(update=changes | {"vllm": vllm, "sampling": sampling, "teacher": None, "judge": None})

    def replica_size_in(self, pool: Pool) -> int:
        """The consecutive ranks that hold one copy of each model that generates there."""
        return math.lcm(*(each.replica_size for each in self.samplers_in(pool).values()))

    def with_dtype(self, dtype: str | None) -> "Config":
        """With the precision that the run has settled on."""
        model = self.model.model_copy(update={"torch_dtype": dtype or self.model.torch_dtype})
        return self.model_copy(update={"model": model})

    @property
    def recipe_name(self) -> str:
        return (self.method.custom_recipe or self.algorithm.recipe).rpartition(":")[2]

    @property
    def method_code(self) -> dict[str, str]:
        """The user's hooks and recipe, each as its `file.py:name` or `module:name`, by the key that names it."""
        named = {key: getattr(self.algorithm, key) for key in self.algorithm.code_keys()}
        named["recipe"] = self.method.custom_recipe
        return {key: spec for key, spec in named.items() if spec and ":" in spec}

    @property
    def uses_vllm(self) -> bool:
        return bool(self.vllm and self.vllm.use_vllm and self.algorithm.samples)

    @property
    def replica_size(self) -> int:
        """The consecutive rollout ranks that hold one copy of the policy."""
        return self.vllm.vllm_tensor_parallel_size if self.vllm and self.uses_vllm else 1

    @property
    def max_lag(self) -> int:
        return self.sampling.max_lag if self.sampling else 0

    @property
    def teacher_pool_samples(self) -> bool:
        """Whether a teacher's pass and sampling have to take turns on the same GPUs."""
        shared = any("rollout" in pool.roles and self.teachers_in(pool) for pool in self.pools)
        return shared or self.algorithm.teacher_samples

    @property
    def samples_repeatably(self) -> bool:
        """Whether each batch is cut into the same shares, and so rounds alike, whatever becomes of the replicas."""
        return not (self.max_lag or (self.sampling and self.sampling.multi_turn))

    @property
    def batches_ahead(self) -> int:
        """How many batches are under way while one trains. The last step of each must stay within `max_lag`."""
        batches = max(0, (self.max_lag + 1) // self.algorithm.steps_per_batch - 1)
        return min(batches, 1) if self.teacher_pool_samples else batches

    @property
    def correction(self) -> str | None:
        """For the sampler's log-probabilities. It is on by default where they differ from the trainer's."""
        if not self.sampling:
            return None
        differ = self.max_lag > 0 or self.uses_vllm
        return self.algorithm.correction(needed=differ and not self.sampling.truncates)

    def inference_budget(self, role: str) -> int | None:
        return (self.teacher_settings(role) or self.batch).max_tokens_per_inference_batch

    @property
    def dp(self) -> int:
        return self.layout.dp(self.pool("train").gpus) if self.has_trainer else 1

    @property
    def rows_per_step(self) -> int:
        return max(1, self.batch.global_batch_size // self.algorithm.samples_per_row)

    @property
    def validation_samples(self) -> int:
        """Completions per validation prompt."""
        return (self.validation and self.validation.eval_num_generations) or self.algorithm.samples_per_row

    @property
    def pass_ks(self) -> list[int]:
        """The k for which validation gives pass@k."""
        most = self.validation_samples
        asked = self.validation.eval_pass_k if self.validation else ()
        for_best = map(int, re.findall(r"\bpass@([1-9]\d*)$", self.best_metric))
        return sorted({*(2**power for power in range(most.bit_length())), most, *asked, *for_best})

    @property
    def reference_model(self) -> str | None:
        """The frozen reference to load. Unless one is named, a policy that can switch its adapters off needs none."""
        if not (self.algorithm.uses_reference and self.has_trainer):
            return None
        return self.algorithm.named_reference or (None if self.lora.keeps_base else self.model.source)

    @property
    def models(self) -> dict[str, str]:
        """Every model that the run loads, by its part, at the commit that is pinned."""
        return {part: at_revision(source, self.commits.get(source)) for part, source in self.model_sources.items()}

    @property
    def model_sources(self) -> dict[str, str]:
        """The same, as the config names them."""
        models = {"policy": self.model.source} | self.algorithm.teachers
        if self.has_trainer and (critic := self.algorithm.critic):
            models["critic"] = critic.model or self.model.source
        if self.judge:
            models["judge"] = self.judge.model
        if self.reference_model:
            models["reference"] = self.reference_model
        return models

    @property
    def reward_count(self) -> int:
        """The functions, the environment or the agent, and the reward model."""
        if not (self.rewards and self.sampling):
            return 0
        from_episodes = bool(self.sampling.environment or self.sampling.agent)
        return len(self.rewards.reward_funcs) + from_episodes + ("reward" in self.algorithm.teachers)

    @property
    def plugin_processes(self) -> tuple[int, int]:
        """How many run users' code: for the rewards, and for tools, environments and agents."""
        sampling = self.sampling
        kinds = sum(map(bool, (sampling.tools, sampling.environment, sampling.agent))) if sampling else 0
        return self.rewards.processes if self.rewards else 0, kinds * sampling.tool_workers if sampling else 0

    @property
    def reward_keywords(self) -> list[str]:
        """Those that only some runs offer their rewards."""
        offered = {"judge": self.judge, "environments": self.sampling and self.sampling.environment}
        return [name for name, source in offered.items() if source]

    @property
    def best_metric(self) -> str:
        default = "teacher_kl" if self.rewards and not self.reward_count else self.algorithm.best_metric
        return (self.run.metric_for_best_model or default).removeprefix("eval_")

    @property
    def higher_is_better(self) -> bool:
        if self.run.greater_is_better is not None:
            return self.run.greater_is_better
        metric = self.best_metric
        if "rewards/" not in metric:  # it may be a named set's
            metric = metric.rpartition("/")[2]
        return metric not in _BETTER_WHEN_LOWER

    def order(self, rows: int) -> RowOrder:
        seed = self.run.seed if self.data.dataset_shuffle else None
        return RowOrder(
            rows=rows,
            rows_per_step=self.rows_per_step,
            train_iters=self.run.train_iters,
            epochs=self.run.num_train_epochs,
            seed=seed,
            block=self.algorithm.steps_per_round,
            repeats=self.algorithm.rounds_per_batch,
        )

    @property
    def sections(self) -> dict[str, Settings]:
        """The groups of top-level keys that this run has, by their field."""
        groups = {name: value for name, value in self if isinstance(value, Settings)}
        return {name: group for name, group in groups.items() if name not in ("teacher", "judge", "inference")}

    @property
    def plugins(self) -> list[tuple[str, str]]:
        """The user's code that the config names, each as its kind and its `file.py:name` or `module:name`."""
        found = []
        for section in self.sections.values():
            for key, kind in section.code_keys().items():
                value = getattr(section, key) or ()
                specs = [value] if isinstance(value, str) else value.values() if isinstance(value, dict) else value
                found += [(kind, spec) for spec in specs if ":" in spec]  # a built-in has no colon
        return found

    def resolved(self) -> dict[str, Any]:
        """Every key with its value, in the shape of a config file."""
        values: dict[str, Any] = {}
        for section in self.sections.values():
            values |= section.model_dump(mode="json")
        values["colocate_groups"] = [list(pool.roles) for pool in self.pools if len(pool.roles) > 1]
        for pool in self.pools:
            private = {key: (HIDDEN,) for key in ("setup", "prefix") if getattr(pool.slurm, key)}  # they may hold keys
            public = pool.model_copy(update={"slurm": pool.slurm.model_copy(update=private)})
            values |= {role: public.model_dump(mode="json", exclude={"roles"}) for role in pool.roles}
        if self.teacher:
            values["teacher"] |= self.teacher.model_dump(mode="json")
        if self.judge:
            values["judge"] |= self.judge.model_dump(mode="json")
        for name, model in values.pop("teacher_models", {}).items():
            role = f"teacher.{name}"
            own = values.pop(role) | self.named_teachers[role].model_dump(mode="json") if role in values else {}
            values.setdefault("teachers", {})[name] = {"model": model} | own
        return values
