"""Reading from a run's metrics whether it has diverged, and which checkpoints are from before that."""

from collections.abc import Iterable

from suite.common.json_log import LogRow

_MOST_GROWTH = 3  # of the loss, over the first step's or over 1


def last_healthy_step(rows: Iterable[LogRow]) -> int | None:
    """The last step whose weights were still sound. None unless the steps that were logged last have diverged."""
    bound = None
    first_bad = None
    for row in (row for row in rows if "grad_norm" in row):
        loss = row.get("loss", 0)
        if bound is None and loss is not None:
            bound = _MOST_GROWTH * max(abs(loss), 1)
        if row["grad_norm"] is None or loss is None or abs(loss) > bound:
            first_bad = first_bad or row["step"]
        elif row["grad_norm"]:  # overflowing norms can give a plain loss with no gradient
            first_bad = None
    # A step's metrics are those of the weights that the step before it left.
    return None if first_bad is None else max(0, first_bad - 2)
