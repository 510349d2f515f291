"""Recognising tokens and keys, to keep them out of files, command lines and messages."""

import os
import re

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


def holds_secret(text: str) -> bool:
    return bool(_SECRET.search(text))


def redact(text: str) -> str:
    """Without what looks like a secret, and without the values of variables that are named like one."""
    for name, value in os.environ.items():
        if len(value) >= 12 and re.fullmatch(rf"{_NAME}|\w+_key", name, re.IGNORECASE):
            text = text.replace(value, HIDDEN)
    return _SECRET.sub(lambda match: (match["label"] or "") + HIDDEN, text)
