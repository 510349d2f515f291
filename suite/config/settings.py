"""The common behaviour of every group of settings, and the marks that a key's field can carry.

The comment beside a field, or the docstring under it, describes the key to users: tools/keys writes docs/keys.md
from them.
"""

from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

T = TypeVar("T")


class Mark(Enum):
    """A key without marks must stay the same when a run resumes. If it is a data key, changing it tokenises anew."""

    MAY_CHANGE = auto()  # when a run resumes
    NOTED = auto()  # it may change, but that changes what the steps compute, so a notice says so
    COMPARED_WHEN_KNOWN = auto()  # on resuming, what it leads to must stay the same: rows, weights or precision
    NOT_IN_CACHE_KEY = auto()  # it changes no row's tokens, or reaches the token cache's key in a resolved form
    NAMES_FILE = auto()  # `submit` copies the file, and on resuming only its name counts


class NamesCode(NamedTuple):
    """The mark of a key that names users' code. Like a file, that is copied, with its imports. It is also tried out."""

    kind: Literal["reward", "tool", "environment", "agent", "method"]


MayChange = Annotated[T, Mark.MAY_CHANGE]
Noted = Annotated[T, Mark.MAY_CHANGE, Mark.NOTED]


def absolute(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError("the home folder that it starts with is unknown. Yours is written ~/") from None


def _as_text(value: Any) -> Any:
    if value == "" or "\0" in str(value):
        raise ValueError("it must be a path")
    return str(value) if type(value) in (int, float) else value


def _as_tuple(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def located(spec: str) -> str:
    """With its file as an absolute path."""
    place, _, name = spec.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError("it must be file.py:name or module:name")
    return f"{absolute(Path(place))}:{name}" if place.endswith(".py") else spec


Plugin = Annotated[str, AfterValidator(located)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, BeforeValidator(_as_text), AfterValidator(absolute)]
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_as_tuple)]


class Settings(BaseModel):
    """A frozen group of keys. A validator's ValueError becomes the reason in the user's message."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def keys_marked(cls, *marks: Mark) -> set[str]:
        """The keys that carry any of these marks."""
        return {key for key, field in cls.model_fields.items() if any(mark in field.metadata for mark in marks)}

    @classmethod
    def code_keys(cls) -> dict[str, str]:
        """The keys that name users' code, each with the kind of that code."""
        fields = cls.model_fields.items()
        return {key: mark.kind for key, field in fields for mark in field.metadata if isinstance(mark, NamesCode)}

    @field_validator("*", mode="before")
    @classmethod
    def _no_flag_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read `true` as 1."""
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("it takes a value, not true or false")
        return value
