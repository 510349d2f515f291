"""Whether the cluster can ever grant a job."""

from launchers.job import Component
from suite.config.config import Config


def check_request(config: Config, job: list[Component]) -> None:
    pass
