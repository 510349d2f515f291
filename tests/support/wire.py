"""A record of what the controller asks the samplers, and of their answers."""

import contextlib
from unittest import mock

from suite.rpc.messages import Generate, Progress
from suite.rpc.workers import Workers


@contextlib.contextmanager
def sampler_traffic():
    """A list of (rank, Generate or Progress), in the controller's order."""
    traffic, send, take = [], Workers.send, Workers._take

    def sending(workers, worker, command):
        if isinstance(command, Generate):
            traffic.append((worker.rank, command))
        return send(workers, worker, command)

    def taking(workers, worker, message):
        if isinstance(message, Progress):
            traffic.append((worker.rank, message))
        take(workers, worker, message)

    with mock.patch.object(Workers, "send", sending), mock.patch.object(Workers, "_take", taking):
        yield traffic


def answered(traffic):
    """Each completion that came back, as (rank, request, seed, completion)."""
    asked = {request.key: request for _, each in traffic if isinstance(each, Generate) for request in each.requests}
    results = [(rank, sampled) for rank, each in traffic if isinstance(each, Progress) for sampled in each.results]
    return [
        (rank, asked[sampled.key], asked[sampled.key].seeds[sample], completion)
        for rank, sampled in results
        for sample, completion in zip(sampled.samples, sampled.completions, strict=True)
    ]
