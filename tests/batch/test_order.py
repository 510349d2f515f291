import dataclasses

from hypothesis import given, settings
from hypothesis import strategies as st

from suite.batch.order import RowOrder


def rows(order, first=1):
    return [index for step in range(first, order.steps + 1) for index in order.indices(step)]


@settings(derandomize=True)
@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 3), st.none() | st.integers(0, 99))
def test_each_epoch_holds_every_row_once(count, per_step, epochs, seed):
    order = RowOrder(count, per_step, epochs=epochs, seed=seed)
    seen = rows(order)
    assert [sorted(seen[start : start + count]) for start in range(0, len(seen), count)] == [
        list(range(count))
    ] * epochs
    assert all(len(order.indices(step)) == per_step for step in range(1, order.steps)) and order.indices(order.steps)
    assert seed is not None or seen == list(range(count)) * epochs

    longer = dataclasses.replace(order, epochs=epochs + 1)
    extended = dataclasses.replace(longer, done=order.steps, rows_done=len(seen))
    assert seen + rows(extended, order.steps + 1) == rows(longer)


def test_repeated_blocks_take_rows_in_their_first_round_only():
    order = RowOrder(10, 2, block=2, repeats=2)
    assert [order.indices(step) for step in range(1, order.steps + 1)] == [
        *([0, 1], [2, 3], [], []),
        *([4, 5], [6, 7], [], []),
        *([8, 9], []),
    ]
    assert rows(dataclasses.replace(order, done=4, rows_done=4), first=5) == [4, 5, 6, 7, 8, 9]
    cut = dataclasses.replace(order, train_iters=5)
    assert (cut.steps, cut.total_rows) == (5, 6)


def test_epochs_and_seeds_shuffle_differently():
    first, second = rows(RowOrder(30, 30, epochs=2, seed=0)), rows(RowOrder(30, 30, seed=1))
    assert len({tuple(first[:30]), tuple(first[30:]), tuple(second), tuple(range(30))}) == 4


def test_whichever_limit_comes_first_ends_the_run():
    assert [RowOrder(10, 4, *limits).steps for limits in ((None, None), (9, None), (9, 2), (2, 2))] == [3, 9, 5, 2]
    assert [step for step in range(1, 9) if RowOrder(10, 4).ends_epoch(step)] == [3, 5, 8]
