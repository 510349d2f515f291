"""What a run measures about itself, and where it reports."""

from typing import Literal

from suite.config.settings import OneOrMore, Settings


class TrackingSettings(Settings):
    report_to: OneOrMore[Literal["wandb", "tensorboard", "none"]] = ()
    wandb_project: str | None = None
    wandb_entity: str | None = None
    wandb_exp_name: str | None = None
