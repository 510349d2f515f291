"""One settings class per algorithm: its own keys, and what it needs from the rest of the suite."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from suite.config.sections import model_source
from suite.config.settings import NonNegative, Positive, Settings
from suite.data.batch import RowKind
from suite.models.architecture import Head


class RecipeSettings(Settings):
    rows: ClassVar[RowKind]
    head: ClassVar[Head] = "lm"
    online: ClassVar[bool] = False  # it samples and rewards completions
    best_metric: ClassVar[str] = "loss"

    @property
    def samples_per_row(self) -> int:
        """How much of `global_batch_size` one row of data fills."""
        return 1

    @property
    def uses_reference(self) -> bool:
        return False


class ReferenceSettings(RecipeSettings):
    """A recipe that compares the policy with a frozen model, by default the one it started from."""

    ref_model: str | None = None

    @field_validator("ref_model")
    @classmethod
    def _locate(cls, name: str | None) -> str | None:
        return name and model_source(name)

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


class GrpoSettings(ReferenceSettings):
    recipe: Literal["grpo"] = "grpo"
    rows = "prompt"
    online = True
    best_metric = "reward"

    num_generations: int = 8
    loss_type: Literal["grpo"] = "grpo"
    beta: NonNegative = 0.04
    epsilon: Positive = 0.2
    epsilon_high: Positive | None = None

    @field_validator("num_generations")
    @classmethod
    def _comparable(cls, size: int) -> int:
        if size < 2:
            raise ValueError("GRPO compares the completions of one prompt, so it needs 2 or more. 8 is usual")
        return size

    @property
    def samples_per_row(self) -> int:
        return self.num_generations

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0


Algorithm = (
    SftSettings
    | PretrainSettings
    | EmbeddingSettings
    | RerankerSettings
    | GenerativeRerankerSettings
    | DpoSettings
    | KtoSettings
    | RewardModelSettings
    | GrpoSettings
)

RECIPES: dict[str, type[RecipeSettings]] = {kind.model_fields["recipe"].default: kind for kind in get_args(Algorithm)}
