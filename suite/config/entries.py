"""A block's keys with their places in the file, and the messages for those that cannot be used."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from suite.common.errors import ConfigError
from suite.common.secrets import HIDDEN, redact
from suite.config import swift
from suite.config.document import Document, Key
from suite.config.settings import Settings

S = TypeVar("S", bound=Settings)


class Entry(NamedTuple):
    key: Key  # as the user wrote it
    value: Any


Entries = dict[str, Entry]


def read_entries(document: Document, block: Key, values: Any) -> Entries:
    """The keys of a block that are set, under their own names."""
    if not isinstance(values, dict):
        example = "{partition: gpu}" if block[-1] == "slurm" else "{gpus: 4}"
        raise document.error(block, f"`{'.'.join(block)}: {show(values)}` must be a block of keys, such as {example}.")
    entries: Entries = {}
    for written, value in values.items():
        name = swift.ALIASES.get(written, str(written))
        key = (*block, str(written))
        if value is None or (written, value) == ("task_type", "causal_lm"):
            continue
        if name in entries and entries[name].value != value:
            raise document.error(key, f"`{written}` and `{entries[name].key[-1]}` disagree. Keep one.")
        entries[name] = Entry(key, value)
    return entries


def build(document: Document, kind: type[S], entries: Entries) -> S:
    mine = {name: entry for name, entry in entries.items() if name in kind.model_fields}
    try:
        return kind(**{name: entry.value for name, entry in mine.items()})
    except ValidationError as failure:
        # Each kind that a key may be gives an error of its own. The first is enough.
        errors = failure.errors()
        firsts = {error["loc"][:1]: error for error in reversed(errors)}
        explained = [str(_explain(document, error, mine)) for error in sorted(firsts.values(), key=errors.index)]
        raise ConfigError("\n".join(explained)) from None


def _explain(document: Document, error: Mapping[str, Any], entries: Entries) -> Exception:
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    if not error["loc"]:
        return document.error((), f"{reason}.")
    name = str(error["loc"][0])
    if name not in entries:
        return document.error((), f"`{name}` is missing. Add it; `hetsuite init` lists examples.")
    key, value = entries[name]
    shown = HIDDEN if name == "env" else show(value)
    return document.error(key, f"`{'.'.join(key)}: {shown}` cannot be used: {reason}.")


def suggest(name: str, choices: Iterable[str]) -> str:
    common = {"learning_rate": "lr", "max_steps": "train_iters", "model_name_or_path": "model"}
    close = difflib.get_close_matches(common.get(name, name.lower()), sorted(choices), n=1)
    return f"Did you mean `{close[0]}`?" if close else ""


def show(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else redact(str(value))
    return text if text and text.isprintable() and len(text) < 200 else repr(text[:200])
