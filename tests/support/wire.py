"""A record of what the controller asks the samplers, and of their answers."""

import contextlib
from unittest import mock

from suite.rpc.messages import Generate
from suite.rpc.workers import Workers


@contextlib.contextmanager
def generate_calls():
    """A list of (rank, command, its reply's future)."""
    calls, original = [], Workers.send

    def send(workers, worker, command):
        reply = original(workers, worker, command)
        if isinstance(command, Generate):
            calls.append((worker.rank, command, reply))
        return reply

    with mock.patch.object(Workers, "send", send):
        yield calls
