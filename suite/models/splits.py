"""How a traced model's layers can be split between tensor- and context-parallel ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a weight, in `count` equal units, such as heads. Each rank takes whole units."""

    units: str  # what they are, in the plural
    count: int
    width: int  # of all the units
    shareable: bool = False  # with more ranks than units, each rank computes some of a unit and gathers the rest
    exchanged: bool = False  # context-parallel ranks exchange their tokens for these units


@dataclass(frozen=True)
class Splits:
    parts: tuple[Part, ...] = ()
    weights: frozenset[str] = frozenset()  # by their stored names: those of which a rank holds 1 / TP
    unsplit_block: str | None = None  # the first that is of no known kind

    def problem(self, tp: int, cp: int) -> str | None:
        tensor, context = f"`tensor_model_parallel_size: {tp}`", f"`context_parallel_size: {cp}`"
        if tp > 1 and self.unsplit_block:
            return f"{tensor} is not possible for this model, since its {self.unsplit_block} cannot be split"
        for part in self.parts:
            units = f"the model's {part.count} {part.units}"
            if part.count % tp and not part.shareable:
                return f"{tensor} does not divide {units}"
            if part.count % tp and tp % part.count:
                return f"{tensor} is neither a divisor nor a multiple of {units}"
            if part.width % tp:
                return f"{tensor} does not divide the width of the model's {part.units}, {part.width}"
            if part.exchanged and part.count % (tp * cp):
                return f"{tensor} x {context} does not divide {units}"
        return None
