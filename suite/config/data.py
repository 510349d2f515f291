"""Settings that choose the rows and turn them into tokens."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import field_validator

from suite.config.settings import Count, Fraction, Natural, OneOrMore, Settings, absolute

ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
BUILT_IN_TEMPLATES = ("chatml", "plain", "none")

LossScale = Literal[
    "default", "last_round", "all", "ignore_empty_think", "default+ignore_empty_think", "last_round+ignore_empty_think"
]


class Spec(NamedTuple):
    """One entry of `dataset`, written `name[:subset][#sample]`."""

    name: str  # an absolute path or pattern, or a hub name
    subset: str | None = None
    sample: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.strip() or "\0" in text or len(text) > 4000:
            raise ValueError("it must be a file, a folder or a hub data set")
        name, subset, sample = text, None, None
        if not _exists(name) and (match := re.fullmatch(r"(.+)#([^/#]*)", name)):
            name = match[1]
            if not re.fullmatch(r"[1-9][0-9]{0,8}", match[2]):
                raise ValueError("`#` must be followed by a number of rows, as in train.jsonl#500")
            sample = int(match[2])
        if "://" in name:
            raise ValueError("addresses are not read; download the file, or give a hub name like org/name")
        if not _exists(name) and (match := re.fullmatch(r"(.+):([^/:]+)", name)):
            name, subset = match[1], match[2]
        return cls(name if _is_hub_name(name) else _absolute(name), subset, sample)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def __str__(self) -> str:
        subset = f":{self.subset}" if self.subset else ""
        return self.name + subset + (f"#{self.sample}" if self.sample else "")


def _absolute(name: str) -> str:
    return str(absolute(Path(name)))


def _exists(name: str) -> bool:
    try:
        return Path(_absolute(name)).exists()
    except OSError:
        return False


def _is_hub_name(name: str) -> bool:
    """`data/train` is a misspelt path, not a hub name, where there is a folder `data`."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or _exists(name.partition("/")[0]):
        return False
    return not name.lower().endswith((*ENDINGS, ".gz", ".xlsx"))


class DataSettings(Settings):
    harmless: ClassVar[frozenset[str]] = frozenset({"dataset_num_proc", "strict"})

    dataset: OneOrMore[str]
    val_dataset: OneOrMore[str] = ()
    split_dataset_ratio: Fraction = 0.0
    dataset_shuffle: bool = True
    dataset_num_proc: Count = 1
    columns: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    strict: bool = False

    system: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    loss_scale: LossScale | None = None  # unset: last_round for preferences, else default
    max_length: Count | None = None
    truncation_strategy: Literal["delete", "left", "right"] = "delete"

    infonce_hard_negatives: Natural | None = None
    max_positive_samples: Count = 1
    max_negative_samples: Natural = 7

    @field_validator("dataset", "val_dataset")
    @classmethod
    def _absolute_sources(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(Spec.parse(text)) for text in texts)

    @field_validator("dataset")
    @classmethod
    def _some_source(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        if not texts:
            raise ValueError("it must name at least one file, folder or hub data set")
        return texts

    @field_validator("columns")
    @classmethod
    def _distinct_names(cls, columns: dict[str, str]) -> dict[str, str]:
        if len(set(columns.values())) < len(columns):
            raise ValueError("two columns cannot get the same new name")
        return columns

    @field_validator("chat_template")
    @classmethod
    def _template_name_or_file(cls, name: str | None) -> str | None:
        if name is None or name in BUILT_IN_TEMPLATES:
            return name
        if not (name.endswith(".jinja") or (name and _exists(name))):
            raise ValueError(f"it must be {', '.join(BUILT_IN_TEMPLATES)} or the path of a .jinja file")
        return _absolute(name)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_template_variables(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        reserved = {"messages", "conversation", "tools", "chat_template", "tokenize", "add_generation_prompt"}
        if taken := sorted(reserved & set(kwargs)):
            raise ValueError(f"{taken[0]} is set for each row and cannot be given here")
        return kwargs
