"""One settings class per algorithm, with what it needs from the rest of the suite. `online` holds the others."""

from collections.abc import Collection
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from suite.batch.groups import RowKind
from suite.config.data import DataSettings
from suite.config.sampling import SamplingSettings
from suite.config.sections import ModelSource
from suite.config.settings import Count, NonNegative, Positive, Settings
from suite.models.architecture import Head

Compared = Literal["nothing", "pair", "row"]


class Critic(NamedTuple):
    """A value model that trains beside the policy. None takes the policy's model, or its rate."""

    model: str | None
    lr: float | None


class ReferenceSync(NamedTuple):
    """Every so many `steps`, the reference moves this `share` of the way to the policy."""

    steps: int
    share: float


class Conflict(NamedTuple):
    """A key whose value this recipe cannot use, with the message that says why and what to do."""

    key: str
    message: str


class RecipeSettings(Settings):
    """A recipe's own keys. Its class variables and properties tell the rest of the suite what it needs."""

    rows: ClassVar[RowKind]
    head: ClassVar[Head] = "lm"
    online: ClassVar[bool] = False  # it takes the sampling keys
    rewarded: ClassVar[bool] = False  # it takes the reward keys
    needs_teacher_states: ClassVar[bool] = False  # its loss reads the teacher's whole distribution
    needs_both_labels: ClassVar[bool] = False  # it learns nothing unless some labels are 0 and some are not
    takes_generation_batch: ClassVar[bool] = False  # ms-swift's `generation_batch_size`
    teacher_block_model: ClassVar[str] = "teacher_model"  # the key that `teacher.model` stands for
    best_metric: ClassVar[str] = "loss"

    @property
    def retrieval_loss(self) -> str | None:
        """The loss that its rows of queries and documents must suit."""
        return None

    @property
    def compares(self) -> Compared:
        """The sequences that its loss compares, which one microbatch must hold."""
        return "pair" if self.rows in ("pair", "reward_pair") else "nothing"

    @property
    def reads_vocabulary(self) -> bool:
        """Whether its loss needs logits over the whole vocabulary."""
        return self.head == "lm" and not self.label_words

    @property
    def label_words(self) -> dict[str, str]:
        """By key, the words whose logits give a score, the positive first. Each must be one token."""
        return {}

    @property
    def samples_per_row(self) -> int:
        """How much of `global_batch_size` one row of data fills."""
        return 1

    @property
    def steps_per_round(self) -> int:
        """How many steps' rows are sampled at once."""
        return 1

    @property
    def rounds_per_batch(self) -> int:
        """How often training goes through those samples."""
        return 1

    @property
    def steps_per_batch(self) -> int:
        """How many steps train on what is sampled at once. Checkpoints fall between such runs of steps."""
        return self.steps_per_round * self.rounds_per_batch

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def reference_sync(self) -> ReferenceSync | None:
        return None

    @property
    def named_reference(self) -> str | None:
        """The reference, where it is not the model that the policy starts from."""
        return None

    @property
    def samples(self) -> bool:
        """Whether it needs the rollout role."""
        return self.online

    @property
    def teachers(self) -> dict[str, str]:
        """The frozen models of the teacher roles, by their parts: `teacher` or each `teacher.NAME`, and `reward`."""
        return {}

    @property
    def teacher_names(self) -> list[str]:
        """Those of the `teachers` block."""
        return [part.partition(".")[2] for part in self.teachers if "." in part]

    @property
    def distilled(self) -> list[str]:
        """The parts of those that the policy learns from."""
        return [part for part in self.teachers if part != "reward"]

    @property
    def teacher_samples(self) -> bool:
        """Whether the teacher also generates answers."""
        return False

    @property
    def critic(self) -> Critic | None:
        return None

    @property
    def estimator(self) -> tuple[str, str]:
        """For a group's advantages: the estimator, and whose deviation scales them."""
        return "grpo", "group"

    def correction(self, needed: bool) -> str | None:
        """How its loss corrects for the sampler's log-probabilities. `needed`: they differ from the trainer's."""
        return None

    def conflict(self, data: DataSettings, sampling: SamplingSettings | None, reward_count: int) -> Conflict | None:
        """The first of its rules on other groups of keys that is broken."""
        return None

    def notices(self, blocks: Collection[str]) -> list[str]:
        """What to tell the user, whose file has blocks for these roles."""
        return []


class ReferenceSettings(RecipeSettings):
    """A recipe that compares the policy with a frozen model, by default the one it started from."""

    ref_model: ModelSource | None = None  # The frozen model to stay close to. Unset: `model`.
    sync_ref_model: bool = False  # Moves the reference towards the policy now and then. Checkpoints then hold it too.
    ref_model_sync_steps: Count = 512  # The steps between those moves.
    ref_model_mixup_alpha: Annotated[float, Field(gt=0, le=1)] = 0.6  # The policy's share in the new reference.

    @property
    def uses_reference(self) -> bool:
        return True

    @property
    def named_reference(self) -> str | None:
        return self.ref_model

    @property
    def reference_sync(self) -> ReferenceSync | None:
        return ReferenceSync(self.ref_model_sync_steps, self.ref_model_mixup_alpha) if self.sync_ref_model else None


class SftSettings(RecipeSettings):
    recipe: Literal["sft"] = "sft"  # Supervised fine-tuning on the answers in chats.
    rows = "chat"


class PretrainSettings(RecipeSettings):
    recipe: Literal["pretrain"] = "pretrain"  # Next-token training on plain text.
    rows = "text"


class EmbeddingSettings(RecipeSettings):
    recipe: Literal["embedding"] = "embedding"  # Trains a vector per text, for retrieval.
    rows = "embedding"
    head = "embedding"
    best_metric = "mrr"

    loss_type: Literal["infonce", "cosine_similarity", "contrastive"] = "infonce"
    """`infonce` ranks a query's positive above its negatives. The others fit a pair's cosine to its `label`."""
    infonce_temperature: Positive = 0.1  # Divides the cosines.
    infonce_use_batch: bool = True  # All documents of the batch are negatives, not only the row's own.
    contrastive_margin: Positive = 0.5  # The cosine distance beyond which `contrastive` leaves a negative alone.

    @property
    def retrieval_loss(self) -> str:
        return self.loss_type

    @property
    def compares(self) -> Compared:
        return "nothing" if self.loss_type == "infonce" else "pair"


class RankingSettings(RecipeSettings):
    needs_both_labels = True
    best_metric = "mrr"

    loss_type: Literal["pointwise_reranker", "listwise_reranker"] = "pointwise_reranker"
    """Judge each document on its own, or each positive against its row's negatives."""
    listwise_reranker_temperature: Positive = 1.0  # Divides the scores.

    @property
    def retrieval_loss(self) -> str:
        return self.loss_type

    @property
    def compares(self) -> Compared:
        return "row" if self.loss_type == "listwise_reranker" else "nothing"


class RerankerSettings(RankingSettings):
    recipe: Literal["reranker"] = "reranker"  # Trains a head that scores a query and a document.
    rows = "reranker"
    head = "score"


class GenerativeRerankerSettings(RankingSettings):
    recipe: Literal["generative_reranker"] = "generative_reranker"  # Scores a document by the odds of answering yes.
    rows = "generative_reranker"

    generative_reranker_positive_token: str = "yes"  # The one token that means relevant.
    generative_reranker_negative_token: str = "no"  # The one token that means not relevant.

    @property
    def label_words(self) -> dict[str, str]:
        return self.model_dump(include={"generative_reranker_positive_token", "generative_reranker_negative_token"})


class DpoSettings(ReferenceSettings):
    recipe: Literal["dpo"] = "dpo"  # Direct preference optimization, on chosen and rejected answers.
    rows = "pair"

    beta: Positive = 0.1  # Scales the log-ratios to the reference. Higher keeps the policy closer to it.
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"  # DPO's own loss, IPO's squared one, or a hinge.
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of labels taken to be wrong. Only with `sigmoid`."""
    rpo_alpha: NonNegative = 0.0  # The weight of an added SFT loss on the chosen answers.
    reference_free: bool = False  # Takes the reference's log-probabilities as 0, and loads none.

    @model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if self.label_smoothing and self.loss_type != "sigmoid":
            raise ValueError(f"`label_smoothing` applies to `loss_type: sigmoid`, not {self.loss_type}. Remove it")
        return self

    @property
    def uses_reference(self) -> bool:
        return not self.reference_free


class KtoSettings(ReferenceSettings):
    recipe: Literal["kto"] = "kto"  # Kahneman-Tversky optimization, on single answers marked good or bad.
    rows = "verdict"

    beta: Positive = 0.1  # Scales the log-ratios to the reference. Higher keeps the policy closer to it.
    desirable_weight: NonNegative = 1.0  # Multiplies the loss of good answers.
    undesirable_weight: NonNegative = 1.0  # Multiplies the loss of bad answers.


class RewardModelSettings(RecipeSettings):
    recipe: Literal["rm"] = "rm"  # Trains a reward model on chosen and rejected answers.
    rows = "reward_pair"
    head = "score"

    center_rewards_coefficient: NonNegative = 0.0  # The weight of a term that keeps the scores around 0.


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
