"""Recognising tokens and keys, to keep them out of files, command lines and messages."""

import os
import re
from collections.abc import Iterable, Mapping

HIDDEN = "<hidden>"

_NAME = r"(?:[a-z0-9]+[_-])*[a-z]*(?:token|secret|password|passwd|credentials?|apikey|(?:api|access|secret)[_-]key)"
_SECRET = re.compile(
    "|".join(
        [
            r"(?<=://)[^/\s@'\"]+(?=@)",  # a URL's user and password
            r"\b(?:hf_|ghp_|github_pat_|glpat-|sk-|wandb_v1_)[\w-]{20,}",
            rf"(?P<label>(?<![a-z0-9_]){_NAME}=['\"]?)[^\s'\"$`&][^\s'\"&]*",  # but not TOKEN=$(cat file)
        ]
    ),
    re.IGNORECASE,
)
_KEY_LIKE = re.compile(r"(?<![\w/.-])[\w-]*(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}[\w+=-]*(?![\w/.-])", re.IGNORECASE)
_known: set[str] = set()


def remember(variables: Mapping[str, str], commands: Iterable[str] = ()) -> None:
    """Have `redact` hide the keys among a config's variables and in its commands, also where they are not set."""
    assigned = [pair for command in commands for pair in re.findall(r"(\w+)=['\"]?([^\s'\"$`;]+)", command)]
    for name, value in (*variables.items(), *assigned):
        if len(value) >= 8 and _is_secret_name(name) and not value.startswith("/"):
            _known.add(value)
    _known.update(key for text in (*variables.values(), *commands) for key in _KEY_LIKE.findall(text))


def _is_secret_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{_NAME}|(\w+_)?(key|pass|auth)", name, re.IGNORECASE))


def holds_secret(text: str) -> bool:
    return bool(_SECRET.search(text))


def redact(text: str) -> str:
    """Without what looks like a secret, and without the values of variables that are named like one."""
    named = {value for name, value in os.environ.items() if len(value) >= 12 and _is_secret_name(name)}
    for value in sorted(named | _known, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return _SECRET.sub(lambda match: (match["label"] or "") + HIDDEN, text)
