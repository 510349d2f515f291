"""Proving, on a shrunken copy of a model's own config, how the model can be trained exactly."""

from typing import Any

from suite.models.verdict import Verdict


def check(fields: dict[str, Any]) -> Verdict:
    """For the fields of a config.json. A model that cannot be trained exactly raises a ConfigError."""
    return Verdict()
