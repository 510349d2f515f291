"""Which of several teachers a row learns from."""

from collections.abc import Sequence

from suite.batch.groups import Example
from suite.common.errors import ConfigError


def teacher_of(example: Example, names: Sequence[str]) -> str | None:
    """Of the named ones, that of the row's `teacher` column, by its part in the run."""
    if not names:
        return None
    name = str(given).strip() if (given := example.columns.get("teacher")) is not None else ""
    if not name and len(names) == 1:
        name = names[0]
    if name not in names:
        found = f"the teacher {name!r}" if name else "no `teacher`"
        raise ConfigError(f"the row {example.source} has {found}. Give it one of {', '.join(names)}.")
    return f"teacher.{name}"
