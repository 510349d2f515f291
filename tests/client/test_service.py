"""The service over replicas that only note what they are sent, and whose answers the tests give."""

import asyncio
import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from suite.client.service import RolloutService
from suite.common.errors import WorkerFault
from suite.rpc.messages import Access, Generate, Progress, Request, Serving, TakeWeights
from tests.client.test_lag import load

SERVING = Serving(Access("node", 0, b""), "H100")
REQUEST = Request(0, np.array([1], np.int32), [(0,)], 9)


class Replica:
    node = "node"

    def __init__(self, joined=False):
        self.joined, self.serving, self.got = joined, SERVING, []
        self.ranks, self.send = [SimpleNamespace(listeners={})], self.got.append

    def report(self, version, room=10_000):
        self.ranks[0].listeners["policy"](Progress("policy", version, [], room, 0))


def open_service(tmp_path, **settings):
    """Return it, with its fleet. Any replica that lives and dies with the run is never ready."""
    config = load(tmp_path, rollout={"gpus": 1}, **settings)
    worker = SimpleNamespace(hello=SimpleNamespace(result=lambda: SimpleNamespace(node="node")), listeners={})
    workers = SimpleNamespace(
        of=lambda *roles: [worker] if "train" in roles or not config.runtime.replica_failover else [],
        call=lambda *_: [SERVING],
        send=lambda *_: None,
        together=contextlib.nullcontext,
        launcher=SimpleNamespace(outside_address="node"),
    )
    said = []
    fleet = SimpleNamespace(
        replicas=[], attach=lambda _: None, surroundings=SimpleNamespace(report=said.append), said=said
    )
    loop = SimpleNamespace(call=asyncio.get_running_loop().call_soon)
    return RolloutService(config, "policy", workers, fleet, loop), fleet


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_decoding_goes_on_after_weights_that_the_replica_already_had(tmp_path):
    """A fetch may find a later snapshot than it asked for. The next TakeWeights then pauses no request."""

    async def main():
        service, _ = open_service(tmp_path, max_lag=2, partial_rollouts=True)
        service.arrive(replica := Replica())
        service.publish(0)
        await settle()
        replica.report(version=1)
        service.submit(REQUEST, 0)
        await settle()
        service.publish(1)
        await settle()
        assert [type(each) for each in replica.got[-3:]] == [Generate, TakeWeights, Generate]

    asyncio.run(main())


def test_a_joiner_that_comes_back_to_a_run_without_failover_gets_the_present_weights(tmp_path):
    async def main():
        service, fleet = open_service(tmp_path, max_lag=1, replica_failover=False)
        fleet.replicas.append(Replica(joined=True))
        service.publish(0)
        fleet.replicas.clear()
        service.publish(1)
        service.arrive(joiner := Replica(joined=True))
        await settle()
        joiner.report(version=joiner.got[0].version)
        job = service.submit(REQUEST, 1)
        await settle()
        assert job.running, "it would be held for weights that come only after its batch"

    asyncio.run(main())


@pytest.mark.parametrize(("room", "own_is_lost", "ready"), [(10_000, False, 2), (5_000, False, 1), (10_000, True, 0)])
def test_at_lag_0_a_joiner_that_is_ready_first_is_still_compared_with_the_runs_own(tmp_path, room, own_is_lost, ready):
    async def main():
        service, fleet = open_service(tmp_path)
        service.arrive(own := Replica())
        service.arrive(joiner := Replica(joined=True))
        service.publish(0)
        await settle()
        joiner.report(0, room)
        await settle()
        assert not service.replicas and not fleet.said
        if own_is_lost:
            service.depart(own, WorkerFault("died"))
        else:
            own.report(0)
        await settle()
        assert service.replicas == ready and len(fleet.said) == (ready < 2)

    asyncio.run(main())
