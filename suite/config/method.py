"""The keys of a user's own method that every recipe takes."""

import json
from typing import Annotated, Any

from pydantic import Field, field_validator

from suite.config.settings import NamesCode, Plugin, Settings


class MethodSettings(Settings):
    custom_recipe: Annotated[Plugin | None, NamesCode("method")] = None
    """Where `recipe: file.py:name` is kept. That recipe takes the rows, roles and keys of the built-in one that
    `based_on` names: by default `grpo` if the config has a reward, and else `sft`."""
    plugin_args: dict[str, Any] = Field(default_factory=dict)  # Your method's own settings, which it gets as `args`.

    @field_validator("plugin_args")
    @classmethod
    def _as_json(cls, args: dict[str, Any]) -> dict[str, Any]:
        """As workers and queued jobs get them."""
        try:
            return json.loads(json.dumps(args, allow_nan=False))
        except TypeError as error:
            raise ValueError(f"it takes numbers, texts, lists and blocks: {error}") from None
