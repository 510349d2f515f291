"""What a run measures about itself, and where it reports."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from suite.config.settings import Count, MayChange, Natural, NonNegative, OneOrMore, Settings


class TrackingSettings(Settings):
    report_to: MayChange[OneOrMore[Literal["wandb", "tensorboard", "none"]]] = ()  # Where else metrics are logged.
    wandb_project: MayChange[str | None] = None  # Unset: `WANDB_PROJECT`, or `hetsuite`.
    wandb_entity: MayChange[str | None] = None  # Unset: `WANDB_ENTITY`, or your default team.
    wandb_exp_name: MayChange[str | None] = None  # Unset: `WANDB_NAME`, or the run folder's name.
    wandb_group: MayChange[str | None] = None  # Unset: `WANDB_RUN_GROUP`, or in a sweep the name of its folder.
    wandb_tags: MayChange[OneOrMore[Annotated[str, Field(min_length=1, max_length=64)]]] = ()  # Unset: `WANDB_TAGS`.
    telemetry_seconds: MayChange[NonNegative] = 2  # Between samples of each GPU and machine. 0 takes none.
    profile_steps: MayChange[OneOrMore[Count]] = ()  # The steps to run under torch's profiler.
    profile_ranks: MayChange[OneOrMore[Natural]] = (0,)  # The ranks of each pool that are profiled.

    @field_validator("wandb_project")
    @classmethod
    def _as_wandb_allows(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", name):
            raise ValueError("wandb takes 1 to 128 characters, without / \\ # ? % or :. A team goes in `wandb_entity`")
        return name

    @field_validator("telemetry_seconds")
    @classmethod
    def _not_too_often(cls, seconds: float) -> float:
        if 0 < seconds < 0.1:
            raise ValueError("NVML has no new values that often. Use 0.1 or more, or 0 for no samples")
        return seconds
