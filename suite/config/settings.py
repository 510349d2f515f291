"""The common behaviour of every group of settings."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

T = TypeVar("T")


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

    @field_validator("*", mode="before")
    @classmethod
    def _no_flag_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read `true` as 1."""
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("it takes a value, not true or false")
        return value
