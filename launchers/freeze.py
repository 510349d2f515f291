"""What a queued job takes with it, so that later edits do not change it."""

import contextlib
import json
import os
from collections.abc import Iterator

from launchers.environment import exported
from suite.config.config import Config
from suite.errors import ConfigError

# The values of `slurm.env`, by pool. Slurm keeps a job's environment from other users, also over a requeue.
POOL_VARIABLES = "HETSUITE_POOL_VARIABLES"


def freeze(config: Config) -> Config:
    return config


@contextlib.contextmanager
def frozen(config: Config) -> Iterator[str]:
    """Yield the text from which `thaw` restores the config in a job that is submitted inside the block."""
    with exported({POOL_VARIABLES: json.dumps({pool.name: pool.slurm.env for pool in config.pools})}):
        yield config.model_dump_json()


def thaw(text: str) -> Config:
    fields, variables = json.loads(text), json.loads(os.environ.get(POOL_VARIABLES, "{}"))
    for pool in fields["pools"]:
        values = variables.get(pool["roles"][0], {})
        if values.keys() != pool["slurm"]["env"].keys():
            problem = "the values of `slurm.env` travel in the job's environment, and this job has lost them"
            raise ConfigError(f"{fields['name']}: {problem}. Queue it with `hetsuite submit`.")
        pool["slurm"]["env"] = values
    return Config.model_validate_json(json.dumps(fields))
