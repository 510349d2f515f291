"""One settings class per algorithm, with what it needs from the rest of the suite. `online` holds the others."""

from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from suite.batch.groups import RowKind
from suite.config.sections import ModelSource
from suite.config.settings import NonNegative, Positive, Settings
from suite.models.architecture import Head


class Critic(NamedTuple):
    """A value model that trains beside the policy. None takes the policy's model, or its rate."""

    model: str | None
    lr: float | None


class RecipeSettings(Settings):
    rows: ClassVar[RowKind]
    head: ClassVar[Head] = "lm"
    online: ClassVar[bool] = False  # it takes the sampling keys
    rewarded: ClassVar[bool] = False  # it takes the reward keys
    needs_teacher_states: ClassVar[bool] = False  # its loss reads the teacher's whole distribution
    best_metric: ClassVar[str] = "loss"

    @property
    def samples_per_row(self) -> int:
        """How much of `global_batch_size` one row of data fills."""
        return 1

    @property
    def steps_per_batch(self) -> int:
        """How many steps train on what is sampled at once. Checkpoints fall between such runs of steps."""
        return 1

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def samples(self) -> bool:
        """Whether it needs the rollout role."""
        return self.online

    @property
    def teachers(self) -> dict[str, str]:
        """The models that the teacher role serves: `teacher`, `reward`, or both."""
        return {}

    @property
    def teacher_samples(self) -> bool:
        """Whether the teacher also generates answers."""
        return False

    @property
    def critic(self) -> Critic | None:
        return None


class ReferenceSettings(RecipeSettings):
    """A recipe that compares the policy with a frozen model, by default the one it started from."""

    ref_model: ModelSource | None = None

    @property
    def uses_reference(self) -> bool:
        return True


class SftSettings(RecipeSettings):
    recipe: Literal["sft"] = "sft"
    rows = "chat"


class PretrainSettings(RecipeSettings):
    recipe: Literal["pretrain"] = "pretrain"
    rows = "text"


class EmbeddingSettings(RecipeSettings):
    recipe: Literal["embedding"] = "embedding"
    rows = "embedding"
    head = "embedding"
    best_metric = "mrr"

    loss_type: Literal["infonce", "cosine_similarity", "contrastive"] = "infonce"
    infonce_temperature: Positive = 0.1
    infonce_use_batch: bool = True
    contrastive_margin: Positive = 0.5


class RankingSettings(RecipeSettings):
    best_metric = "mrr"

    loss_type: Literal["pointwise_reranker", "listwise_reranker"] = "pointwise_reranker"
    listwise_reranker_temperature: Positive = 1.0


class RerankerSettings(RankingSettings):
    recipe: Literal["reranker"] = "reranker"
    rows = "reranker"
    head = "score"


class GenerativeRerankerSettings(RankingSettings):
    recipe: Literal["generative_reranker"] = "generative_reranker"
    rows = "generative_reranker"

    generative_reranker_positive_token: str = "yes"
    generative_reranker_negative_token: str = "no"


class DpoSettings(ReferenceSettings):
    recipe: Literal["dpo"] = "dpo"
    rows = "pair"

    beta: Positive = 0.1
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    rpo_alpha: NonNegative = 0.0
    reference_free: bool = False

    @model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if self.label_smoothing and self.loss_type != "sigmoid":
            raise ValueError(f"`label_smoothing` applies to `loss_type: sigmoid`, not {self.loss_type}. Remove it")
        return self

    @property
    def uses_reference(self) -> bool:
        return not self.reference_free


class KtoSettings(ReferenceSettings):
    recipe: Literal["kto"] = "kto"
    rows = "verdict"

    beta: Positive = 0.1
    desirable_weight: NonNegative = 1.0
    undesirable_weight: NonNegative = 1.0


class RewardModelSettings(RecipeSettings):
    recipe: Literal["rm"] = "rm"
    rows = "reward_pair"
    head = "score"

    center_rewards_coefficient: NonNegative = 0.0


Offline = (
    SftSettings
    | PretrainSettings
    | EmbeddingSettings
    | RerankerSettings
    | GenerativeRerankerSettings
    | DpoSettings
    | KtoSettings
    | RewardModelSettings
)
