"""The process in which `submit` tries a frozen job's first acts: importing plug-ins, and finding data offline."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from launchers.submit.freeze import thaw
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.data.check import specs_of


def _plugins(config: Config) -> None:
    from suite.environments.agent import load_agent
    from suite.environments.instances import load_environments
    from suite.environments.tools import load_tools
    from suite.rewards.functions import load_reward

    loaders: dict[str, Callable[[str], object]] = {
        "reward": load_reward,
        "tool": load_tools,
        "environment": load_environments,
        "agent": load_agent,
    }
    for kind, spec in config.plugins:
        if kind != "method":
            loaders[kind](spec)
    if config.method_code:
        from suite.controller.trial import try_method

        try_method(config)


def _data(config: Config) -> None:
    from suite.data.sources import find_source

    for spec, validation in specs_of(config.data):
        try:
            find_source(spec, validation)
        except ConfigError as error:
            fix = "Name its subset, as in org/name:subset, or set `slurm.offline: false`"
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"the job would not find {spec} offline. {fix}.\n{reason}") from None


if __name__ == "__main__":
    try:
        {"plugins": _plugins, "data": _data}[sys.argv[1]](thaw(Path(sys.argv[2]).read_text()))
    except ConfigError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(2)
    os._exit(0)  # without waiting for threads that a plug-in started
