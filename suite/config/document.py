"""A YAML file and its command-line overrides, as plain values that remember where they were written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

from suite.common.errors import ConfigError
from suite.common.secrets import redact

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 20_000

Key = tuple[str, ...]


class _Loader(yaml.SafeLoader):
    """PyYAML with fewer kinds of plain scalars: null, true, false and decimal numbers. All else is text.

    PyYAML's own are YAML 1.1's, where `1e-5` is text, `12:00:00` is 43200 and `no` is false. ruamel.yaml has 1.2's, but
    would change what files mean: an account `0123` becomes 123, a name `0x1F` becomes 31, and `2025-01-31` a date.
    """


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


@dataclass
class Document:
    name: str
    values: dict[str, Any]
    origins: dict[Key, str] = field(default_factory=dict)

    def where(self, key: Key) -> str:
        """The place of `key`, or of the nearest block around it."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key, self.name)

    def error(self, key: Key, problem: str) -> ConfigError:
        return ConfigError(f"{self.where(key)}: {problem}")

    def get(self, *key: str) -> Any:
        """None for a key that is not set."""
        value: Any = self.values
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def override(self, key: Key, value: Any) -> None:
        block = self.values
        for name in key[:-1]:
            inner = block.get(name)
            if inner is not None and not isinstance(inner, dict):
                raise ConfigError(
                    f"cannot set {'.'.join(key)}: `{name}` is {redact(repr(inner))}, not a block of keys."
                )
            block[name] = dict(inner or {})  # a copy, as a YAML anchor may share it with another role
            block = block[name]
        block[key[-1]] = value
        self.origins = {old: place for old, place in self.origins.items() if old[: len(key)] != key}
        self.origins[key] = f"{self.name}, overridden"


def read_document(path: Path, overrides: Sequence[str] = ()) -> Document:
    origins: dict[Key, str] = {}
    values = _parse(_read(path), str(path), origins)
    if not isinstance(values, dict):
        found = "is empty" if values is None else "is not a list of `key: value` lines"
        raise ConfigError(f"{path} {found}. `hetsuite init` lists examples to start from.")
    document = Document(str(path), values, origins)
    apply_overrides(document, overrides)
    return document


def apply_overrides(document: Document, overrides: Sequence[str]) -> None:
    for text in overrides:
        name, equals, value = text.partition("=")
        if not (name and equals):
            fix = "Write key=value, as in lr=1e-5 or train.gpus=8"
            raise ConfigError(f"cannot read the override {redact(text)!r}. {fix}.")
        document.override(tuple(name.split(".")), _parse(value, f"the override {name}", {}))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. `hetsuite init` lists example configs.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB. Give the YAML config here, and data under `dataset`.")
    return raw


def _parse(source: bytes | str, name: str, origins: dict[Key, str]) -> Any:
    try:
        loader = _Loader(source)
        if loader.prefix(2) == "\ufeff\ufeff":  # YAML allows several byte order marks, and PyYAML skips only one
            loader.forward(2)
        node = loader.get_single_node()
        if node is None:
            return None
        _survey(node, name, origins)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{name}:{mark.line + 1}" if mark else name
        raise ConfigError(f"{place}: not valid YAML: {error.problem}. {_likely_fix(loader.buffer)}") from None
    except ReaderError as error:
        raise _unreadable(error, source, name) from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{name}: not valid YAML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{name} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None


def _unreadable(error: ReaderError, source: bytes | str, name: str) -> ConfigError:
    if isinstance(source, str) or error.encoding == "unicode":  # it is text, but holds a control character
        return ConfigError(f"{name}: not valid YAML: {error}")
    line = source.count(b"\n", 0, error.position) + 1
    return ConfigError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.")


def _likely_fix(text: str) -> str:
    if text.lstrip("\ufeff").lstrip().startswith("```"):
        return "Remove the lines of the Markdown fence (```)."
    if ":\xa0" in text:
        return "A no-break space (U+00A0) follows a colon. Type a plain space there."
    return "Indent with spaces, and quote text that holds `: `, `#`, `%` or brackets."


def _survey(root: yaml.Node, name: str, origins: dict[Key, str]) -> None:
    """Record each key's line; refuse repeated keys, and documents that grow without bound through aliases."""
    stack: list[tuple[yaml.Node, Key]] = [(root, ())]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        node, key = stack.pop()
        if len(key) > MAX_DEPTH:
            raise ConfigError(f"{name} nests deeper than {MAX_DEPTH} levels. Flatten it.")
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, (*key, str(index))) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for label, value in node.value:
                inner = (*key, str(label.value))
                place = f"{name}:{label.start_mark.line + 1}"
                if inner in origins:
                    raise ConfigError(f"{place}: `{'.'.join(inner)}` is also set at {origins[inner]}. Keep one.")
                origins[inner] = place
                stack.append((value, inner))
    raise ConfigError(f"{name} holds more than {MAX_VALUES} values. Give data under `dataset`.")
