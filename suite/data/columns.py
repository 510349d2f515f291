"""The names that a row's columns go by, and the reading of single cells."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

from suite.data.lines import check_value
from suite.data.row_notices import RowError, brief
from suite.data.unread import is_part_of_question, leaves, matters

# Within each tuple the earlier name wins.
MESSAGES = ("messages", "conversations", "conversation")
QUERY = ("query", "prompt", "instruction", "question", "problem", "input")
RESPONSE = (
    *("response", "completion", "output", "solution", "answer", "answers", "answer_key"),
    *("target", "targets", "text", "content"),
)
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
TEXT = ("text", "content", "document", "response", "completion")
CHOSEN = ("chosen", "chosen_messages", "chosen_response")
REJECTED = ("rejected", "rejected_messages", "rejected_response")
LABEL = ("label", "kto_tag")
ANCHOR = ("query", "anchor", "question", "sentence1", "prompt", "problem", "input", "instruction")
POSITIVE = (
    *("positive_messages", "positive", "positives", "pos", "document", "passage", "context"),
    *("sentence2", "response", "answer", "output"),
)
NEGATIVE = ("negative_messages", "negative", "negatives", "neg", "hard_negatives", "rejected_response")

KNOWN = frozenset(
    (*MESSAGES, *QUERY, *RESPONSE, *SYSTEM, *TOOLS, *TEXT, *CHOSEN, *REJECTED, *LABEL, *ANCHOR, *POSITIVE)
).union(NEGATIVE)

_MOST_BYTES = 1024  # of a binary cell that rewards get; a larger one is a file, such as a further image
_ADJACENT_QUOTES = re.compile(r"""['"]\s+['"]""")
_DECIMAL_COMMA = re.compile(r"(?![+-]?[1-9]\d*,\d{3}$)[+-]?\d+,\d+")  # 1,234 could be either
_FLAGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


@lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


class Columns:
    """One row, renamed by the `columns` key. Names match in any letter case; a blank cell is absent."""

    def __init__(self, row: Any, renames: dict[str, str]) -> None:
        if isinstance(row, RowError):
            raise row
        if isinstance(row, str | list):
            row = {"text" if isinstance(row, str) else "messages": row}
        if not isinstance(row, dict):
            raise RowError("it is not an object with named columns", brief(row))
        self.notes: list[str] = []  # what the user should know about a row that is kept
        self._cells = self._renamed(row, renames) if renames else row
        self._taken: set[str] = set()
        self._reported: set[str] = set()  # not read, which a note says already
        self._names: dict[str, list[str]] = {}
        for name in self._cells:
            self._names.setdefault(canonical(name), []).append(name)

    def _renamed(self, row: dict[str, Any], renames: dict[str, str]) -> dict[str, Any]:
        """A renamed column replaces one that had its new name. A value at a dotted path is copied."""
        spellings = {canonical(name): name for name in row}
        moved, copied = {}, {}
        for old, new in renames.items():
            root, *steps = old.split(".")
            if (name := old if old in row else spellings.get(canonical(old))) is not None:
                moved[name] = new
            elif steps and (value := _at_path(row.get(spellings.get(canonical(root), root)), steps)) is not None:
                copied[new] = value
            else:
                self.notes.append(f"`columns` renames {brief(old)}, which the row does not have")
        replaced = {canonical(new) for new in (*moved.values(), *copied)}
        kept = (name for name in row if name in moved or canonical(name) not in replaced)
        return {moved.get(name, name): row[name] for name in kept} | copied

    def find(self, *aliases: str) -> list[str]:
        """Those aliases that have a value and have not been taken."""
        return [
            alias
            for alias in aliases
            if alias in self._names
            and alias not in self._taken
            and not all(is_blank(self._cells[name]) for name in self._names[alias])
        ]

    def peek(self, alias: str) -> Any:
        first, *others = self._names[alias]
        if any(self._cells[other] != self._cells[first] for other in others):
            reason = "two of its columns differ only in spelling; choose one with `columns`"
            raise RowError(reason, brief(self._names[alias]))
        return self._cells[first]

    def take(self, *aliases: str) -> Any:
        """The value under the first alias that the row has, or None."""
        present = [alias for alias in aliases if alias in self._names and alias not in self._taken]
        if not present:
            return None
        # A blank answer must not make another column, with another meaning, the answer of this one row.
        alias, value = present[0], self.peek(present[0])
        if value is None and (filled := self.find(*present)):
            alias, value = filled[0], self.peek(filled[0])
        self._taken.add(alias)
        if is_blank(value):
            return None
        if rivals := self.find(*present):
            self.notes.append(f"`{alias}` is read and `{rivals[0]}` is not; `columns` can choose otherwise")
            self._reported.add(rivals[0])
        return value

    def rewrite(self, aliases: Collection[str], change: Callable[[Any], Any]) -> None:
        self._cells = {name: change(cell) if canonical(name) in aliases else cell for name, cell in self._cells.items()}

    def numbered(self, stem: str) -> list[Any]:
        """The values of `stem_1`, `stem_2`, ..."""
        aliases = [alias for alias in self._names if re.fullmatch(rf"{stem}_?\d+", alias)]
        return [self.take(alias) for alias in self.find(*aliases)]

    def for_rewards(self) -> dict[str, Any]:
        """All cells but the conversation, which rewards get as `prompts`."""
        left_out = {*MESSAGES, "prompt"}
        return {name: _json_safe(cell) for name, cell in self._cells.items() if canonical(name) not in left_out}

    def note_unread(self, goes_to_rewards: bool) -> None:
        """Name the columns whose text is in none that was read. Of the rewards', only parts of the question count."""
        unread = [
            name
            for alias in self._names.keys() - self._taken - self._reported
            for name in self._names[alias]
            if matters(alias, self._cells[name])
            and (not goes_to_rewards or is_part_of_question(alias, self._cells[name]))
        ]
        if not unread:
            return
        taken = [self._cells[name] for alias in self._taken for name in self._names[alias]]
        read = "\n".join(str(text) for _, text in leaves(taken))
        if lost := sorted(name for name in unread if not _is_within(self._cells[name], read)):
            fix = "`columns: {yours: context}` adds one to a `query`, and `{yours: _}` drops it"
            self.notes.append(f"the model does not get its columns {brief(lost)}; {fix}")

    def missing(self, what: str, aliases: tuple[str, ...]) -> RowError:
        fix = f"fill in `{aliases[0]}`, or name the column with `columns: {{yours: {aliases[0]}}}`"
        paths = [path for name, cell in self._cells.items() for path in _first_paths(name, cell)]
        return RowError(f"it has no {what}; {fix}", f"its columns are {brief(paths)}")


def _first_paths(name: str, cell: Any) -> list[str]:
    """A column's name, or for one with keys inside, the dotted paths that `columns` would take."""
    inner = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(inner, dict) or canonical(name) in KNOWN:
        return [name]
    return [f"{name}.{key}" for key in inner] or [name]


def _is_within(cell: Any, text: str) -> bool:
    """A lone number is not, since any text may hold its digits."""
    return not isinstance(cell, int | float) and all(str(leaf).strip() in text for _, leaf in leaves(cell))


def _at_path(value: Any, steps: list[str]) -> Any:
    """What a dotted path leads to, or None. A list takes an index; without one, each item goes on."""
    if not steps:
        return value
    value, step = structured(value), steps[0]
    if isinstance(value, dict):
        return _at_path(value.get(step), steps[1:])
    if not isinstance(value, list):
        return None
    if re.fullmatch(r"-?\d{1,9}", step):
        return _at_path(value[int(step)], steps[1:]) if -len(value) <= int(step) < len(value) else None
    found = [item for item in (_at_path(each, steps) for each in value) if item is not None]
    return found[0] if len(found) == 1 else found or None


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, bytes) and len(value) > _MOST_BYTES:
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else str(value)  # the range of msgpack
    return value if value is None or isinstance(value, str) else str(value)


def structured(value: Any) -> Any:
    """A list or object that a table holds as text: JSON, or Python's notation as pandas writes it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = _json_safe(ast.literal_eval(value.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value
        # numpy prints ['a' 'b'], which Python would join into one string.
        if len(_ADJACENT_QUOTES.findall(value)) > len(_ADJACENT_QUOTES.findall(repr(parsed))):
            raise RowError("it has a list without commas; write the cell as JSON", brief(value)) from None
    check_value(parsed)
    return parsed


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise RowError(f"its {what} is not text; write it as one string", brief(value))


def as_flag(value: Any, what: str) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise RowError(f"its {what} is not true or false; write one of those, or 1 or 0", brief(value))
    return flag


def as_number(value: Any, what: str) -> float:
    text = str(value).strip().lower()
    try:
        number = float(_FLAGS.get(text, text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"its {what} is not a finite number; write it like 0.5", brief(value))
    return number
