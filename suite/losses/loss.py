"""What every loss is: a pure function of a microbatch's outputs and targets."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

from msgspec import Struct

from suite.batch.groups import Group
from suite.batch.microbatch import Readout

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")  # a field of targets: a list in the recipe, and a tensor in the loss

# Each metric is a sum and what it is a sum over, so that means are exact across microbatches and ranks.
Sums = dict[str, tuple["Tensor", float]]


class HeadSpec(Struct, frozen=True):
    """What the model's head computes.

    At each scored token: `logprobs`, its log-probability; `values`, the score head; `hidden`, the last hidden state,
    which stays with the worker; `divergence`, that from the teacher, and with `labels` also the log-probability.
    With `entropy`, the entropy beside the log-probabilities has a gradient; without a loss, it is what is read.
    At each sequence's last token: `score`, the score head; `embedding`, the unit hidden state; `contrast`, the logit
    of tokens[0] less that of tokens[1].
    """

    kind: Literal["logprobs", "values", "hidden", "divergence", "score", "embedding", "contrast"] = "logprobs"
    temperature: float = 1.0
    tokens: tuple[int, ...] = ()
    beta: float = 0.0
    top_k: int | None = None
    labels: bool = False
    entropy: bool = False

    @property
    def readout(self) -> Readout:
        return "last" if self.kind in ("score", "embedding", "contrast") else "scored"


@dataclass(frozen=True)
class Outputs:
    """There is no padding: every value belongs to a real token or sequence."""

    values: "Tensor"  # [outputs], or [outputs, hidden] for embeddings; float32
    entropy: "Tensor | None"  # beside log-probabilities
    lengths: "Tensor"  # [sequences]: how many outputs each has
    sequence: "Tensor"  # [outputs]: whose each is
    group: "Tensor"  # [sequences]: which group each is in
    groups: int
    logprobs: "Tensor | None" = None  # beside a divergence

    def per_sequence(self, values: "Tensor") -> "Tensor":
        """Sum [outputs] to [sequences]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)


@dataclass(frozen=True)
class Targets:
    """What a loss needs beside the model's outputs.

    A recipe fills each field with one entry per sequence, a number or an array. The loss gets the entries of its
    microbatch, joined into one tensor.
    """

    def given(self) -> dict[str, Any]:
        return {name: entries for name, entries in vars(self).items() if entries is not None}

    def select(self, sequences: slice) -> Self:
        return replace(self, **{name: entries[sequences] for name, entries in self.given().items()})


class NoTargets(Targets):
    pass


class Loss(Struct, frozen=True, tag=True):
    """The step's loss is the sum of its microbatches' results, divided by `denominator` of all its groups.

    It travels to the workers as its class's name and its fields, so `catalogue.AnyLoss` must list it.
    """

    targets: ClassVar[Any] = NoTargets
    whole_groups: ClassVar[bool] = False  # it compares the sequences of a group
    fusable: ClassVar[bool] = True  # the head may call it on partial outputs, to differentiate it as it goes

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec()

    @property
    def per_token(self) -> bool:
        """Whether each token's gradient depends on that token's output alone."""
        return False

    def at(self, step: int) -> Self:
        """As it is sent for this step."""
        return self

    def has_zero_gradient(self, targets: Any, places: range) -> bool:
        """Whether these sequences add nothing to the loss or its gradient, whatever the model computes."""
        return False

    def denominator(self, groups: list[Group]) -> float:
        return len(groups)

    def __call__(self, outputs: Outputs, targets: Any) -> tuple["Tensor", Sums]:
        raise NotImplementedError
