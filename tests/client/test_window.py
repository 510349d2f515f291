from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.batch.order import RowOrder
from suite.client.window import Window


def play(window, durations, batches):
    """On a clock that moves only while a batch waits. Return the batches, and before which each group began."""
    running, began, taken, now = {}, {}, [], 0

    def wait():
        nonlocal now
        now = min(end for end, _ in running.values())
        for number in [number for number, (end, _) in running.items() if end == now]:
            running.pop(number)[1].set_result(number)

    for batch in range(batches):
        for number in range(len(began), min(len(durations), len(began) + window.free)):
            running[number], began[number] = (now + durations[number], Future()), batch
            window.add(running[number][1])
        taken.append(window.take(wait))
    return taken, began


@pytest.fixture(autouse=True, scope="module")
def _no_pauses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("suite.client.window._POLL_SECONDS", 0)
        yield


def test_a_batch_takes_the_first_that_are_done_and_waits_for_a_slow_one_at_the_bound():
    taken, _ = play(Window(size=2, ahead=2), [100, 2, 1, 3, 4, 1, 1, 1], batches=4)
    assert taken == [[1, 2], [3, 5], [0, 4], [6, 7]]


@settings(max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from([1, 2, 3, 50]), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 4), st.data()
)
def test_each_row_trains_once_within_the_lag_also_across_two_resumes(durations, size, ahead, data):
    order, trained = RowOrder(len(durations), size, seed=1), []
    for last in (False, False, True):
        rows = [index for step in range(order.done + 1, order.steps + 1) for index in order.indices(step)]
        left = order.steps - order.done
        steps, window = left if last else data.draw(st.integers(0, max(0, left - 1))), Window(size, ahead)
        taken, began = play(window, [durations[row] for row in rows], steps)
        assert all(batch - began[number] <= ahead for batch, numbers in enumerate(taken) for number in numbers)
        assert all(len(numbers) == size for numbers in taken[:-1])
        trained += [rows[number] for numbers in taken for number in numbers]
        overtaken = order.overtaken_after(len(trained), window.overtaken)
        order = RowOrder(
            len(durations), size, seed=1, done=order.done + steps, rows_done=len(trained), overtaken=overtaken
        )
    assert sorted(trained) == list(range(len(durations)))
