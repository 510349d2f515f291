"""Which of several teachers a row learns from."""

from collections.abc import Sequence

from suite.batch.groups import Example
from suite.common.errors import ConfigError


def teacher_of(example: Example, names: Sequence[str]) -> str | None:
    """Of the named ones, that of the row's `teacher` column, by its part in the run."""
    if not names:
        return None
    name = example.columns.get("teacher", names[0] if len(names) == 1 else None)
    if str(name).strip() not in names:
        found = "no `teacher`" if name is None else f"the teacher {name!r}"
        raise ConfigError(f"the row {example.source} has {found}. Give it one of {', '.join(names)}.")
    return f"teacher.{str(name).strip()}"
