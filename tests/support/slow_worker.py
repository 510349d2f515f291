"""A worker and a reward that are slow on purpose."""

import time

from suite.rpc.messages import Forward, Generate
from suite.worker.role_host import RoleHost
from tests.support import spy

SECONDS = 5


def forked(environment):
    """SLOW_WORKER names the one that sleeps before it samples or trains, as `rollout 1`."""
    handle = RoleHost.handle

    def slowly(host, command):
        works = isinstance(command, Forward) or (isinstance(command, Generate) and command.requests)
        if works and environment["SLOW_WORKER"] == f"{host._pool_name} {host._rank}":
            time.sleep(SECONDS)
        return handle(host, command)

    RoleHost.handle = slowly
    spy.forked(environment)


def slow_reward(completion_ids, **_):
    time.sleep(SECONDS)
    return [sum(ids) % 7 / 7 for ids in completion_ids]
