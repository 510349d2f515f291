"""What the check of a model has proved. It depends on the config alone, and holds for every layout."""

import itertools
from dataclasses import dataclass, field
from typing import Literal

# The suite's own attention over a packed row, or one of the model's own over one sequence at a time.
Attention = Literal["packed", "sdpa", "eager"]


@dataclass(frozen=True)
class LogitTransform:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)"""

    scale: float = 1.0
    softcap: float | None = None
    bias_name: str | None = None  # in the files


@dataclass(frozen=True)
class Verdict:
    attention: Attention = "packed"
    why_not_packed: str = ""
    logits: LogitTransform = LogitTransform()
    # A cut is the number of the first layer of a stage. Each of these has its reason.
    refused_cuts: dict[int, str] = field(default_factory=dict)
    untrained: tuple[str, ...] = ()  # parameters that no gradient reaches, by their names in transformers' model
    length_limit: int | None = None  # beyond it, RoPE's frequencies depend on the length of the whole sequence
    no_tensor_parallel: str | None = None  # why not, for a packed model
    no_context_parallel: str | None = None
    no_recomputation: str | None = None

    @property
    def packed(self) -> bool:
        return self.attention == "packed"

    @property
    def sharing_limit(self) -> int | None:
        """The longest sequence that can share a prefix with others."""
        return self.length_limit if self.packed else 0

    @property
    def notice(self) -> str | None:
        if self.packed:
            return None
        return (
            "This model runs one sequence at a time with its own attention, which is slower and shares no prefix. "
            f"On a packed row, {self.why_not_packed}."
        )

    def pipeline_problem(self, stage_layers: list[int]) -> str | None:
        """Why stages with these numbers of layers would be wrong, and where the model can be cut."""
        crossed = [cut for cut in itertools.accumulate(stage_layers[:-1]) if cut in self.refused_cuts]
        if not crossed:
            return None
        problem = f"A pipeline stage cannot start at layer {crossed[0]}: {self.refused_cuts[crossed[0]]}"
        allowed = [str(cut) for cut in range(1, sum(stage_layers)) if cut not in self.refused_cuts]
        if not allowed:
            return f"{problem}. This model needs `pipeline_model_parallel_size: 1`"
        return (
            f"{problem}. Stages can start at layers {', '.join(allowed)}, counted from 0: "
            "set `decoder_first_pipeline_num_layers` or `decoder_last_pipeline_num_layers`"
        )
