"""The settings of the recipes that train on samples, and the table of all recipes."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from suite.batch.groups import RowKind
from suite.config import recipes
from suite.config.recipes import Critic, RecipeSettings, ReferenceSettings
from suite.config.sections import ModelSource
from suite.config.settings import Count, NonNegative, Positive

Proportion = Annotated[float, Field(ge=0, le=1)]
Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]


class RewardedSettings(ReferenceSettings):
    """What GRPO and PPO share."""

    rows = "prompt"
    online = True
    rewarded = True
    best_metric = "reward"

    num_generations: Count
    reward_model: ModelSource | None = None
    rollout_importance_sampling_mode: Correction | None = None
    rollout_importance_sampling_threshold: Positive = 2.0

    @property
    def samples_per_row(self) -> int:
        return self.num_generations

    @property
    def teachers(self) -> dict[str, str]:
        return {"reward": self.reward_model} if self.reward_model else {}


class GrpoSettings(RewardedSettings):
    recipe: Literal["grpo"] = "grpo"

    num_generations: Count = 8
    beta: NonNegative = 0.04
    kl_in_reward: bool = False
    loss_type: Literal["grpo", "bnpo", "dr_grpo", "dapo", "cispo"] = "grpo"
    epsilon: Positive = 0.2
    epsilon_high: Positive | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    advantage_estimator: Literal["grpo", "rloo", "reinforce_plus_plus"] = "grpo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    steps_per_generation: Count = 1
    dynamic_sample: bool = False
    max_resample_times: Count = 3
    overlong_filter: bool = False
    teacher_model: ModelSource | None = None
    teacher_kl_coef: NonNegative = 1.0

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_estimator(cls, values: Any) -> Any:
        scales = {"rloo": "none", "reinforce_plus_plus": "batch"}
        if isinstance(values, dict) and (scale := scales.get(str(values.get("advantage_estimator")))):
            return {"scale_rewards": scale, "kl_in_reward": True} | values
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.loss_type == "cispo" and (self.epsilon_high or 0) < 1:
            raise ValueError(
                "with `loss_type: cispo`, `epsilon_high` is the ratio's cap. Set it to 1 or more; 5 is usual"
            )
        return self

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    @property
    def steps_per_batch(self) -> int:
        return self.steps_per_generation

    @property
    def teachers(self) -> dict[str, str]:
        return super().teachers | ({"teacher": self.teacher_model} if self.teacher_model else {})


class PpoSettings(RewardedSettings):
    recipe: Literal["ppo"] = "ppo"

    num_generations: Count = 1
    num_ppo_epochs: Count = 4
    kl_coef: NonNegative = 0.05
    cliprange: Positive = 0.2
    cliprange_value: Positive = 0.2
    vf_coef: Positive = 0.1
    gamma: Proportion = 1.0
    lam: Proportion = 0.95
    critic_model: ModelSource | None = None
    critic_lr: NonNegative | None = None

    @property
    def uses_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def critic(self) -> Critic:
        return Critic(self.critic_model, self.critic_lr)


class GkdSettings(RecipeSettings):
    recipe: Literal["gkd"] = "gkd"
    online = True
    needs_teacher_states = True
    best_metric = "divergence"

    teacher_model: ModelSource
    beta: Proportion = 0.5
    lmbda: Proportion = 0.5
    sft_alpha: NonNegative = 0.0
    seq_kd: bool = False
    gkd_logits_topk: Annotated[int, Field(ge=2)] | None = None
    num_generations: Literal[1] = 1

    @field_validator("num_generations", mode="before")
    @classmethod
    def _always_one(cls, _: Any) -> int:
        """As in ms-swift, whose files may carry another value."""
        return 1

    @property
    def rows(self) -> RowKind:  # type: ignore[override]
        """The rows' own answers are needed only where some step trains on them."""
        return "prompt" if self.seq_kd or self.lmbda == 1 else "chat"

    @property
    def samples(self) -> bool:
        return self.lmbda > 0

    @property
    def teachers(self) -> dict[str, str]:
        return {"teacher": self.teacher_model}

    @property
    def teacher_samples(self) -> bool:
        return self.seq_kd


Algorithm = recipes.Offline | GrpoSettings | PpoSettings | GkdSettings

RECIPES: dict[str, type[RecipeSettings]] = {kind.model_fields["recipe"].default: kind for kind in get_args(Algorithm)}
