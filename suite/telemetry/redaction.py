"""Keeping secrets out of what a run writes."""

import os
import re
from typing import Any

_HIDDEN = "[hidden]"
_SECRET = r"(?:[A-Z0-9]+_)*(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD)"  # the name of a variable that holds one
_WRITTEN = re.compile(rf"(\b{_SECRET}=)(?!['\"]?\$)(?:\"[^\"]*\"|'[^']*'|[^\s;'\"]+)|(://[^\s:/@]+:)[^\s/@]+(?=@)")
_SHORTEST = 12  # a shorter value, such as "EMPTY", would hide ordinary words


def redact(value: Any) -> Any:
    """In text, or in JSON values: the environment's secrets, `SOME_KEY=...`, and passwords in addresses."""
    names = [name for name in os.environ if re.fullmatch(_SECRET, name)]
    return _without(value, [secret for name in names if len(secret := os.environ[name]) >= _SHORTEST])


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        named = {key: _HIDDEN for key in value if isinstance(value[key], str) and re.fullmatch(_SECRET, str(key))}
        return {key: _without(each, secrets) for key, each in value.items()} | named
    if isinstance(value, list | tuple):
        return [_without(each, secrets) for each in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, _HIDDEN)
        return _WRITTEN.sub(lambda match: (match[1] or match[2]) + _HIDDEN, value)
    return value
