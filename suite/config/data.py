"""Settings that choose the rows and turn them into tokens."""

from typing import Any

from suite.config.settings import Count, Fraction, OneOrMore, Settings


class DataSettings(Settings):
    dataset: OneOrMore[str]
    val_dataset: OneOrMore[str] = ()
    split_dataset_ratio: Fraction = 0.0
    dataset_shuffle: bool = True
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    max_length: Count | None = None
    strict: bool = False
