"""The queue and the weights' routes, over replicas that only note what they are sent."""

import asyncio
from types import SimpleNamespace

import numpy as np

from suite.client.dispatch import Dispatch
from suite.client.jobs import Job, Seat
from suite.client.weight_routes import WeightRoutes
from suite.common.errors import ConfigError, WorkerFault
from suite.rpc.messages import Access, Completion, Generate, Prefetch, Progress, Request, Sampled, Serving, TakeWeights

TRAINER = Access("trainer", 0, b"")


def seat(node="a", port=0, version=0):
    got = []
    replica = SimpleNamespace(
        got=got, send=got.append, node=node, joined=False, serving=Serving(Access(node, port, b""), None),
        ranks=[None], workers=SimpleNamespace(tell=lambda _, aside: got.append(aside)),
    )  # fmt: skip
    return Seat(replica, version, room=10_000)


def arrive(dispatch, *seats):
    for each in seats:
        dispatch.seats[each] = None
        dispatch.take(each, Progress("policy", 0, [], each.room, 0))


def job(prompt, sample=0, home=None):
    return Job(Request(0, np.array([prompt], np.int32), [(prompt, sample)], 9), 0, home)


def last_sent(seat):
    return [request.seeds for request in seat.replica.got[-1].requests]


def answer(dispatch, seat, request, tokens, version=0, paused=False):
    completion = Completion(np.array(tokens, np.int32), np.zeros(len(tokens)), paused, None, paused)
    count = len(request.seeds)
    sampled = Sampled(request.key, list(range(count)), [completion] * count, None)
    dispatch.take(seat, Progress("policy", version, [sampled], 10_000, seat.received))


def test_a_turn_goes_home_a_paused_one_keeps_its_versions_and_a_lost_one_goes_on_elsewhere():
    async def main():
        dispatch, one, other = Dispatch("policy", shares=None), seat(), seat()
        arrive(dispatch, one, other)
        jobs = [dispatch.submit(job(prompt, sample)) for prompt in (1, 2) for sample in (0, 1)]
        await asyncio.sleep(0)
        assert (last_sent(one), last_sent(other)) == ([[(1, 0), (1, 1)]], [[(2, 0), (2, 1)]])

        (asked,) = other.replica.got[-1].requests
        answer(dispatch, other, asked, [5])
        other.load = 10**6
        turn = dispatch.submit(job(3, home=jobs[3].home))
        await asyncio.sleep(0)
        assert other.replica.got[-1].requests[0].after == (asked.key, 1)

        one.version = 1
        answer(dispatch, one, one.replica.got[-1].requests[0], [7, 8], paused=True)
        await asyncio.sleep(0)
        dispatch.lose(one, WorkerFault("died"))
        other.version = 1
        await asyncio.sleep(0)
        (resumed,) = other.replica.got[-1].requests
        assert [each.tokens.tolist() for each in resumed.drawn] == [[7, 8]] * 2
        answer(dispatch, other, resumed, [7, 8, 9], version=1)
        assert jobs[0].versions.tolist() == [0, 0, 1] and jobs[0].done and not turn.done and not dispatch.failure

    asyncio.run(main())


def test_a_share_is_repeated_whole_and_alone():
    async def main():
        dispatch, one, other = Dispatch("policy", shares=2), seat(), seat()
        arrive(dispatch, one, other)
        for prompt in range(4):
            dispatch.submit(job(prompt))
        await asyncio.sleep(0)
        share = last_sent(one)
        answer(dispatch, one, one.replica.got[-1].requests[0], [5])
        dispatch.lose(one, WorkerFault("died"))
        await asyncio.sleep(0)
        assert len(other.replica.got) == 1
        for request in other.replica.got[-1].requests:
            answer(dispatch, other, request, [5])
        await asyncio.sleep(0)
        assert last_sent(other) == share == [[(0, 0)], [(2, 0)]]

    asyncio.run(main())


def test_a_request_that_fails_on_two_replicas_ends_the_run():
    async def main():
        dispatch = Dispatch("policy", shares=None)
        arrive(dispatch, seat(), seat(), seat())
        poison, failures = dispatch.submit(job(1)), []
        for _ in range(2):
            await asyncio.sleep(0)
            dispatch.lose(poison.running.seat, WorkerFault("rollout rank 0 failed", "out of memory", "Use less."))
            failures.append(dispatch.failure and str(dispatch.failure))
        assert not failures[0] and failures[1].endswith("has now ended several replicas. Use less.")

    asyncio.run(main())


def lose_in_turn(faults, new_weights=False):
    """Whether the run has failed, after each of these has ended the replica that had one request."""

    async def main():
        dispatch = Dispatch("policy", shares=None)
        arrive(dispatch, *(seat() for _ in faults))
        request, failed = dispatch.submit(job(1)), []
        for fault in faults:
            await asyncio.sleep(0)
            request.running.seat.version += new_weights
            dispatch.lose(request.running.seat, fault)
            failed.append(bool(dispatch.failure))
        return failed

    return asyncio.run(main())


def test_a_request_is_blamed_for_two_errors_or_five_losses_but_not_for_weights_that_failed_to_come():
    death, error = WorkerFault("died"), WorkerFault("failed", "no worker could hand over the weights")
    assert lose_in_turn([death, error, error]) == [False, False, True]
    assert lose_in_turn([death] * 5) == [False] * 4 + [True]
    assert lose_in_turn([ConfigError("the prompt is too long")] * 2) == [False, True]
    assert not any(lose_in_turn([error] * 8, new_weights=True))


def test_weights_cross_the_network_once_for_each_node_and_no_copy_has_over_four_readers():
    seats = [seat(f"n{node}", port) for node in range(9) for port in range(2)]
    routes, sources = WeightRoutes(TRAINER, "n0"), []
    while any(each.version < 1 for each in seats):
        routes.update(seats, 1)
        fetching = [each for each in seats if each.replica.got and isinstance(each.replica.got[-1], Prefetch)]
        sources.append([each.replica.got[-1].sources[0].address for each in fetching])
        for each in fetching:
            routes.prefetched(each)
    assert sources == [["trainer"] * 4, ["n1", "n2", "n3", "n4"], []]
    for each in seats:
        nearby = [] if each.replica.node == "n0" else [Access(each.replica.node, 0, b"")]
        assert each.replica.got[-2:] == [TakeWeights(1, [*nearby, TRAINER]), Generate(1, [])]
