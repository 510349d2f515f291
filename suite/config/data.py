"""Settings that choose the rows and turn them into tokens."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Discriminator, Field, Tag, field_validator

from suite.config.settings import Count, Fraction, Mark, Natural, OneOrMore, Settings, absolute

ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
BUILT_IN_TEMPLATES = ("chatml", "plain", "none")

LossScale = Literal[
    "default", "last_round", "all", "ignore_empty_think", "default+ignore_empty_think", "last_round+ignore_empty_think"
]


class Spec(NamedTuple):
    """One entry of `dataset`, written `name[:subset[:split]][#sample]`."""

    name: str  # an absolute path or pattern, or a hub name
    subset: str | None = None  # with the split, if one is named
    sample: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.strip() or "\0" in text or len(text) > 4000:
            raise ValueError("it must be a file, a folder or a hub data set")
        name = text
        subset = sample = None
        if not _exists(name) and (match := re.fullmatch(r"(.+)#([^/#]*)", name)):
            name = match[1]
            if not re.fullmatch(r"[1-9][0-9]{0,8}", match[2]):
                raise ValueError("`#` must be followed by a number of rows, as in train.jsonl#500")
            sample = int(match[2])
        if "://" in name:
            raise ValueError("addresses are not read; download the file, or give a hub name like org/name")
        if not _exists(name) and (match := re.fullmatch(r"(.+?):([^/:]+|[^/:]*:[^/:]+)", name)):
            name, subset = match[1], match[2]
        return cls(name if _is_hub_name(name) else _absolute(name), subset, sample)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def __str__(self) -> str:
        subset = f":{self.subset}" if self.subset else ""
        sample = f"#{self.sample}" if self.sample else ""
        return self.name + subset + sample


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
    return not name.lower().endswith((*ENDINGS, ".gz", ".zst", ".xlsx"))


_Sources = Annotated[
    Annotated[OneOrMore[str], Tag("sources")] | Annotated[dict[str, OneOrMore[str]], Tag("sets")],
    Discriminator(lambda value: "sets" if isinstance(value, dict) else "sources"),
]


class DataSettings(Settings):
    dataset: Annotated[OneOrMore[str], Mark.COMPARED_WHEN_KNOWN, Mark.NOT_IN_CACHE_KEY]
    """Files, folders or Hugging Face data sets to train on, each as `name[:subset][#rows]`."""
    val_dataset: Annotated[_Sources, Mark.MAY_CHANGE, Mark.NOT_IN_CACHE_KEY] = ()
    """Those to validate on. As `{NAME: SOURCE}`, each set also gets metrics of its own."""
    split_dataset_ratio: Annotated[Fraction, Mark.NOT_IN_CACHE_KEY] = 0.0
    """The share of `dataset` held out for validation, if there is no `val_dataset`."""
    dataset_shuffle: Annotated[bool, Mark.NOT_IN_CACHE_KEY] = True  # False keeps the files' order.
    dataset_num_proc: Annotated[Count, Mark.MAY_CHANGE, Mark.NOT_IN_CACHE_KEY] = 1
    """Processes that tokenise a large source."""
    columns: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    """Renames columns, as `{old: new}`. `old` may be a dotted path into a cell, and `_` as `new` drops a column."""
    strict: Annotated[bool, Mark.MAY_CHANGE, Mark.NOT_IN_CACHE_KEY] = False
    """Stops at the first row that would be dropped."""

    system: str | None = None  # The system prompt for rows without one, or a .txt file that holds it.
    chat_template: Annotated[str | None, Mark.NAMES_FILE, Mark.NOT_IN_CACHE_KEY] = None
    """`chatml`, `plain`, `none` or a .jinja file. Unset: the model's own."""
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    """Variables for the template, such as `enable_thinking`."""
    loss_scale: LossScale | None = None
    """Which tokens are trained. Unset: `last_round` for `dpo`, `kto` and `rm`, else `default`, which is every assistant
    turn."""
    max_length: Annotated[Count | None, Mark.NOT_IN_CACHE_KEY] = None
    """Tokens in a sequence; for recipes that sample, in the prompt. Unset: what the model has room for."""
    truncation_strategy: Literal["delete", "left", "right"] = "delete"  # Drop a longer row, or cut it on that side.

    max_pixels: Annotated[Count | None, Mark.NOT_IN_CACHE_KEY] = None
    """A larger image is scaled down to this many pixels, before the model's processor sizes it."""
    image_pixel_limit: Annotated[int, Field(ge=1, le=178_000_000), Mark.NOT_IN_CACHE_KEY] = 64_000_000
    """A row with a larger image is dropped before that is decoded."""
    fetch_images: Annotated[bool, Mark.MAY_CHANGE, Mark.NOT_IN_CACHE_KEY] = False
    """Lets `submit`, `run` and `data` download the images that rows give as web addresses."""
    processor_kwargs: Annotated[dict[str, Any], Mark.NOT_IN_CACHE_KEY] = {}  # noqa: RUF012 - pydantic copies defaults
    """Replaces settings of the model's processor, here and in checkpoints, as in `{do_image_splitting: false}`."""

    infonce_hard_negatives: Natural | None = None
    """Negatives per `embedding` row: its first, repeated if it has too few. Unset: all."""
    max_positive_samples: Count = 1  # Positive documents per reranker row: its first.
    max_negative_samples: Natural = 7  # Negative documents per reranker row: its first.

    @property
    def validation_sets(self) -> dict[str, tuple[str, ...]]:
        """The sources of each. Those that have no name are one set, under the empty name."""
        return self.val_dataset if isinstance(self.val_dataset, dict) else {"": self.val_dataset}

    @field_validator("dataset", "val_dataset")
    @classmethod
    def _absolute_sources(cls, texts: Any) -> Any:
        if not isinstance(texts, dict):
            return tuple(str(Spec.parse(text)) for text in texts)
        for name, sources in texts.items():
            if not re.fullmatch(r"[\w.+-]+", name) or name in ("rewards", "tasks"):
                raise ValueError(
                    f"{name!r} cannot name a set. Use letters, digits, . + - and _, but not rewards or tasks"
                )
            if not sources:
                raise ValueError(f"the set {name} has no source")
        return {name: cls._absolute_sources(sources) for name, sources in texts.items()}

    @field_validator("columns")
    @classmethod
    def _distinct_names(cls, columns: dict[str, str]) -> dict[str, str]:
        names = [name for name in columns.values() if name != "_"]
        if len(set(names)) < len(names):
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
