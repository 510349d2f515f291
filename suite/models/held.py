"""A tensor as transformers holds it in memory. PEFT goes by these names, which need not be those of the files."""

from dataclasses import dataclass
from typing import Literal

# The first three can take an adapter. "outside": of the table, the head, or anything else that is in no layer.
HeldKind = Literal["linear", "router", "experts", "other", "outside"]


@dataclass(frozen=True)
class HeldTensor:
    kind: HeldKind
    shape: tuple[int, ...]
    stored: tuple[str, ...]  # the weights of the files that fill it, in turn
    transposed: bool = False  # its inputs come before its outputs

    @property
    def sizes(self) -> tuple[int, int]:
        """Of its outputs and its inputs."""
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.transposed else (rows, columns)
