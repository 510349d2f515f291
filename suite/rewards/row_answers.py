"""Where the field's data sets keep a row's right answer."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from suite.data.columns import canonical, is_blank

# The earlier name wins, so a bare answer comes before a worked solution. verl's files have `reward_model`.
_NAMES = (
    *("final_answer", "answer", "reward_model", "expected_answer", "correct_answer", "reference_answer", "gt_answer"),
    *("golden_answers", "solution", "ground_truth", "target", "response", "output", "answers"),
)


def answer_columns(names: Iterable[str]) -> list[str]:
    """Those that may hold the answer, the likeliest first."""
    return sorted((name for name in names if canonical(name) in _NAMES), key=lambda name: _NAMES.index(canonical(name)))


def row_answer(columns: Mapping[str, Any]) -> Any:
    """The first value under such a name, also within a mapping, as in `reward_model.ground_truth`. None without one."""
    for name in answer_columns(columns):
        value = decoded(columns[name])
        if isinstance(value, dict) and answer_columns(value):
            value = row_answer(value)
        if not is_blank(value):
            return value
    return None


def accepted_answers(answer: Any) -> list[str]:
    """A list holds several forms of the answer, or is itself the answer. No reply can match a mapping."""
    forms = [*answer, answer] if isinstance(answer, list) else [answer]
    if any(isinstance(form, dict) for form in forms):
        return []
    return [str(form) for form in forms if not is_blank(form)]


def decoded(cell: Any) -> Any:
    """A table holds mappings and lists of texts as JSON. Other text stays text: `[1, 2]` is an interval."""
    if isinstance(cell, str) and cell.lstrip().startswith(('{"', '["')):
        try:
            return json.loads(cell)
        except ValueError:
            return cell
    return cell
