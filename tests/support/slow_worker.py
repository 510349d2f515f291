"""A sampler and a reward that are slow on purpose."""

import time

from suite.runtime.host import Host
from suite.runtime.messages import Generate
from tests.support import spy

SECONDS = 2


def forked(environment):
    """SLOW_WORKER names it, as `rollout 1`."""
    handle = Host.handle

    def slowly(host, command):
        if environment["SLOW_WORKER"] == f"{host._pool_name} {host._rank}" and isinstance(command, Generate):
            time.sleep(SECONDS * bool(command.requests))
        return handle(host, command)

    Host.handle = slowly
    spy.forked(environment)


def slow_reward(completion_ids, **_):
    time.sleep(SECONDS)
    return [sum(ids) % 7 / 7 for ids in completion_ids]
