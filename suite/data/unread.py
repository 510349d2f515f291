"""Which of the keys that are not read, in a row or a message, deserve a notice."""

import re
from collections.abc import Iterator
from typing import Any

# These say where a row came from, and are no text for the model.
_BOOKKEEPING = re.compile(
    r"(_.*|unnamed.*|(.*_)?(id|ids|idx|index|uid|uuid|hash|url|date|time|timestamp|at|source|model|type|category))"
    r"|meta|metadata|dataset|split|subset|lang|language|license|tags?|topic|subject|domain|level|difficulty|task"
)
_STEERS_TRAINING = re.compile(r"(.*_)?(weights?|loss|mask|masks|train)(_.*)?")
_PART_OF_QUESTION = re.compile(
    r"(.*_)?(choices?|options?|endings|inputs?|context|passage|paragraph)(_?\w)?|op[a-e]|[a-e]"
)
_NUMBER = re.compile(r"\s*([-+]?[\d.,]+|true|false)\s*", re.IGNORECASE)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value in a nested one, after its dotted path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}.{key}")
    elif value is not None and str(value).strip():
        yield path, value


def matters(name: str, value: Any) -> bool:
    """Text does, and so does a number that is meant to steer training or is part of the question."""
    if not any(leaves(value)) or _BOOKKEEPING.fullmatch(name):
        return False
    is_number = not isinstance(value, dict | list) and _NUMBER.fullmatch(str(value))
    return not is_number or bool(_STEERS_TRAINING.fullmatch(name) or _PART_OF_QUESTION.fullmatch(name))


def is_part_of_question(name: str, value: Any) -> bool:
    """The column, or a key inside it, has a name such as `choices`."""
    names = {name, *(part for path, _ in leaves(value) for part in path.split("."))}
    return any(_PART_OF_QUESTION.fullmatch(each) for each in names if len(each) > 1 or each == name)
