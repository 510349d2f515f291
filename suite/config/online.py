"""The settings of the recipes that train on samples, and the table of all recipes."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from suite.batch.groups import RowKind
from suite.config import recipes
from suite.config.data import DataSettings
from suite.config.recipes import Conflict, Critic, RecipeSettings, ReferenceSettings
from suite.config.sampling import SamplingSettings
from suite.config.sections import ModelSource
from suite.config.settings import Count, NamesCode, NonNegative, Plugin, Positive, located

ESTIMATORS = ("grpo", "rloo", "reinforce_plus_plus")

Proportion = Annotated[float, Field(ge=0, le=1)]
Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]


def _teachers(single: str | None, named: dict[str, str]) -> dict[str, str]:
    """By each one's part in the run."""
    if single and named:
        raise ValueError("`teacher_model` and `teachers` are both set. Give that model a name in `teachers` too")
    return {"teacher": single} if single else {f"teacher.{name}": model for name, model in named.items()}


class RewardedSettings(ReferenceSettings):
    """What GRPO and PPO share."""

    rows = "prompt"
    online = True
    rewarded = True
    best_metric = "reward"

    num_generations: Count
    reward_model: ModelSource | None = None  # A model from `recipe: rm`, whose score is a further reward.
    rollout_importance_sampling_mode: Correction | None = None
    """Weights the loss by the trainer's probability over the sampler's. Unset: `token_truncate` with vLLM or `max_lag`,
    unless `top_p` or `top_k` is set."""
    rollout_importance_sampling_threshold: Positive = 2.0  # Above it, that weight is capped, or masked to 0.
    entropy_coef: float = 0.0  # Subtracts this multiple of the entropy from each token's loss.
    policy_loss: Annotated[Plugin | None, NamesCode("method")] = None
    """Your function of the log-probabilities, in place of the clipped term, as `file.py:name` or `module:name`."""
    group_filter: Annotated[Plugin | None, NamesCode("method")] = None
    """Your function that says whether to train on a group. Dropped groups are replaced."""
    curriculum: Annotated[Plugin | None, NamesCode("method")] = None  # Your class that chooses each step's rows.

    @property
    def samples_per_row(self) -> int:
        return self.num_generations

    @property
    def teachers(self) -> dict[str, str]:
        return {"reward": self.reward_model} if self.reward_model else {}

    def correction(self, needed: bool) -> str | None:
        mode = self.rollout_importance_sampling_mode or ("token_truncate" if needed else "none")
        return None if mode == "none" else mode


class GrpoSettings(RewardedSettings):
    recipe: Literal["grpo"] = "grpo"  # Samples a group of completions per prompt, and moves towards the better ones.
    takes_generation_batch = True

    num_generations: Count = 8  # Completions per prompt. At least 2, unless a teacher alone guides the run.
    beta: NonNegative = 0.04  # The weight of the KL penalty. With 0 no reference is loaded.
    kl_in_reward: bool = False
    """Takes that penalty from the reward instead of adding it to the loss. On by default for `rloo` and
    `reinforce_plus_plus`."""
    loss_type: Literal["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo"] = "grpo"
    """How the tokens' losses are averaged. Instead of clipping the ratio, `cispo` caps it and `sapo` gates it."""
    epsilon: Positive = 0.2  # How far the probability ratio may move from 1 before it is clipped.
    epsilon_high: Positive | None = None  # The same upwards; for `cispo`, the ratio's cap. Unset: `epsilon`.
    delta: Annotated[float, Field(gt=1)] | None = None  # Caps the ratio also where the advantage is negative.
    tau_pos: Positive = 1.0  # The temperature of `sapo`'s gate, for positive advantages.
    tau_neg: Positive = 1.05  # The same for the others.
    top_entropy_quantile: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Only this share of a step's tokens, those of the highest entropy, get the policy term."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives each token the geometric mean of its completion's ratios (GSPO)."""
    advantage_estimator: Annotated[str, NamesCode("method")] = "grpo"
    """`grpo` and `reinforce_plus_plus` subtract the group's mean reward, and `rloo` that of its other completions. Or
    your function, as `file.py:name` or `module:name`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages. By default `none` for `rloo`, and `batch` for
    `reinforce_plus_plus`."""
    steps_per_generation: Count = 1  # Samples the batches of this many steps at once.
    num_iterations: Count = 1  # Goes through those steps this often before it samples again. Each time counts as steps.
    dynamic_sample: bool = False  # Replaces groups whose rewards are all equal with those of new prompts.
    max_resample_times: Count = 3  # How often per batch it, or `group_filter`, may sample replacements.
    overlong_filter: bool = False  # Leaves completions that were cut off out of the loss.
    teacher_model: ModelSource | None = None
    """A model to distil from, on the policy's samples. Rewards are then optional."""
    teacher_models: dict[str, ModelSource] = {}  # noqa: RUF012 - pydantic copies defaults
    """Several, by name. Write them as the `teachers` block, which can also give each its GPUs."""
    teacher_kl_coef: NonNegative = 1.0
    """A token's advantage gains this times the teacher's log-probability less the policy's."""

    @field_validator("advantage_estimator")
    @classmethod
    def _built_in_or_code(cls, name: str) -> str:
        if ":" not in name and name not in ESTIMATORS:
            raise ValueError(f"it must be {', '.join(ESTIMATORS)}, or your own as file.py:name or module:name")
        return name if name in ESTIMATORS else located(name)

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_estimator(cls, values: Any) -> Any:
        scales = {"rloo": "none", "reinforce_plus_plus": "batch"}
        if isinstance(values, dict) and (scale := scales.get(str(values.get("advantage_estimator")))):
            return {"scale_rewards": scale, "kl_in_reward": True} | values
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _teachers(self.teacher_model, self.teacher_models)
        if self.loss_type == "cispo" and (self.epsilon_high or 0) < 1:
            raise ValueError(
                "with `loss_type: cispo`, `epsilon_high` is the ratio's cap. Set it to 1 or more; 5 is usual"
            )
        if self.delta and (self.loss_type in ("cispo", "sapo") or self.policy_loss):
            other = "`policy_loss`" if self.policy_loss else f"`loss_type: {self.loss_type}`"
            raise ValueError(f"`delta` changes the clipped term, which {other} replaces. Remove one of them")
        return self

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0 or bool(self.policy_loss and self.ref_model)

    @property
    def estimator(self) -> tuple[str, str]:
        return self.advantage_estimator, self.scale_rewards

    @property
    def steps_per_round(self) -> int:
        return self.steps_per_generation

    @property
    def rounds_per_batch(self) -> int:
        return self.num_iterations

    @property
    def teachers(self) -> dict[str, str]:
        return super().teachers | _teachers(self.teacher_model, self.teacher_models)

    def conflict(self, data: DataSettings, sampling: SamplingSettings | None, reward_count: int) -> Conflict | None:
        if reward_count and self.num_generations < 2 and self.advantage_estimator in ESTIMATORS:
            problem = "`num_generations: 1` cannot be used: GRPO compares the rewards of 2 or more completions"
            return Conflict("num_generations", f"{problem}. 8 is usual.")
        return None

    def notices(self, blocks: Collection[str]) -> list[str]:
        if self.advantage_estimator not in ESTIMATORS and "scale_rewards" in self.model_fields_set:
            return ["`scale_rewards` has no effect: the result of your `advantage_estimator` is used as it is."]
        return []


class PpoSettings(RewardedSettings):
    recipe: Literal["ppo"] = "ppo"  # Proximal policy optimization, with a critic that learns each token's value.
    teacher_block_model = "reward_model"

    num_generations: Count = 1  # Completions per prompt.
    num_ppo_epochs: Count = 4  # Updates on each batch.
    kl_coef: NonNegative = 0.05  # The weight of the KL penalty in the reward. With 0 no reference is loaded.
    cliprange: Positive = 0.2  # How far the probability ratio may move from 1 before it is clipped.
    cliprange_value: Positive = 0.2  # How far a value may move from the old one.
    vf_coef: Positive = 0.1  # The weight of the value loss.
    gamma: Proportion = 1.0  # The discount of later rewards.
    lam: Proportion = 0.95  # The decay of generalized advantage estimation (GAE).
    critic_model: ModelSource | None = None  # What the critic starts from. Unset: `model`.
    critic_lr: NonNegative | None = None  # The critic's highest learning rate. Unset: `lr`.

    @property
    def uses_reference(self) -> bool:
        return self.kl_coef > 0 or bool(self.policy_loss and self.ref_model)

    @property
    def critic(self) -> Critic:
        return Critic(self.critic_model, self.critic_lr)


class GkdSettings(RecipeSettings):
    recipe: Literal["gkd"] = "gkd"  # Generalized knowledge distillation: matches a teacher's distribution.
    online = True
    needs_teacher_states = True
    takes_generation_batch = True
    best_metric = "divergence"

    teacher_model: ModelSource | None = None  # The model to learn from. It must have the same tokenizer.
    teacher_models: dict[str, ModelSource] = {}  # noqa: RUF012 - pydantic copies defaults
    """Several, by name. Write them as the `teachers` block, which can also give each its GPUs."""
    beta: Proportion = 0.5  # 0 is KL(teacher, student), 1 is KL(student, teacher), and between them Jensen-Shannon.
    lmbda: Proportion = 0.5  # The chance that a step trains on the student's own samples. With 0 no sampler starts.
    sft_alpha: NonNegative = 0.0  # The weight of an added SFT loss on the other steps.
    seq_kd: bool = False  # The other steps train on the teacher's samples instead of the rows' answers.
    gkd_logits_topk: Annotated[int, Field(ge=2)] | None = None
    """Compares only the teacher's k likeliest tokens. It saves no time or memory."""
    num_generations: Annotated[Literal[1], BeforeValidator(lambda _: 1)] = 1  # Any value is read as 1.

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        if not self.teachers:
            raise ValueError("`teacher_model` is missing. Add it, or `teachers`")
        return self

    @property
    def rows(self) -> RowKind:  # type: ignore[override]
        """The rows' own answers are needed only where some step trains on them."""
        return "prompt" if self.seq_kd or self.lmbda == 1 else "chat"

    @property
    def samples(self) -> bool:
        return self.lmbda > 0

    @property
    def teachers(self) -> dict[str, str]:
        return _teachers(self.teacher_model, self.teacher_models)

    @property
    def teacher_samples(self) -> bool:
        return self.seq_kd

    def conflict(self, data: DataSettings, sampling: SamplingSettings | None, reward_count: int) -> Conflict | None:
        if sampling and sampling.multi_turn and self.rows != "prompt":
            key = "agent" if sampling.agent else "tools" if sampling.tools else "environment"
            problem = f"`{key}` needs every step to be sampled, but some would train on the rows' answers"
            return Conflict(key, f"{problem}. Set `lmbda: 1`, or `seq_kd: true`.")
        if sampling and sampling.partial_rollouts and self.lmbda < 1:
            return Conflict(
                "partial_rollouts", "`partial_rollouts` needs the student to sample every step. Set `lmbda: 1`."
            )
        if self.samples and data.loss_scale == "all":
            problem = "`loss_scale: all` leaves a row no prompt for the student to answer"
            return Conflict("loss_scale", f"{problem}. Remove it, or set `lmbda: 0`.")
        return None

    def notices(self, blocks: Collection[str]) -> list[str]:
        if not self.samples and "rollout" in blocks:
            return ["With `lmbda: 0` no sampler starts, so the rollout block's hardware is not used."]
        return []


Algorithm = recipes.Offline | GrpoSettings | PpoSettings | GkdSettings

RECIPES: dict[str, type[RecipeSettings]] = {kind.model_fields["recipe"].default: kind for kind in get_args(Algorithm)}
ONLY_SAMPLING = GrpoSettings(beta=0)  # for a model that generates and is not trained: it asks for no other
