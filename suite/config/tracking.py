"""What a run measures about itself, and where it reports."""

import re
from typing import Literal

from pydantic import field_validator

from suite.config.settings import Count, Natural, NonNegative, OneOrMore, Settings


class TrackingSettings(Settings):
    report_to: OneOrMore[Literal["wandb", "tensorboard", "none"]] = ()
    wandb_project: str | None = None
    wandb_entity: str | None = None
    wandb_exp_name: str | None = None
    telemetry_seconds: NonNegative = 2
    profile_steps: OneOrMore[Count] = ()
    profile_ranks: OneOrMore[Natural] = (0,)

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
