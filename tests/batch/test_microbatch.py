import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from tests.support.groups import batches, make_groups


def context(batch, place):
    """The tokens that the one at `place` attends to, itself included."""
    segment = np.searchsorted(batch.query_bounds, place, side="right") - 1
    keys = np.arange(batch.key_bounds[segment], batch.key_bounds[segment + 1])
    keys = keys if batch.key_index is None else batch.key_index[keys]
    seen = keys[: len(keys) - (batch.query_bounds[segment + 1] - 1 - place)]
    assert batch.positions[seen].tolist() == list(range(len(seen)))
    return batch.tokens[seen].tolist()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(batches, st.sampled_from(["scored", "last"]), st.integers(1, 4))
def test_each_output_sees_exactly_its_own_sequence(groups, readout, multiple):
    batch, wanted = lay_out(groups, readout, multiple), []
    for group in groups:
        for branch in group.branches:
            whole = [*group.prefix, *branch.tokens]
            targets = len(group.prefix) + np.flatnonzero(branch.scored)
            wanted.append([(whole, whole[-1])] if readout == "last" else [(whole[:i], whole[i]) for i in targets])
    found = [(context(batch, place), label) for place, label in zip(batch.reads, batch.labels, strict=True)]
    assert found == [output for outputs in wanted for output in outputs]
    assert batch.lengths.tolist() == list(map(len, wanted))
    real = batch.tokens[: batch.real_tokens].tolist()
    assert len(set(real)) == len(real), "a token is computed twice"
    assert len(batch.tokens) % multiple == 0 and len(batch.tokens) - len(real) < multiple + (not real)


def test_the_targets_are_the_answer_and_its_stop_token():
    row = Branch(np.array([11, 12, 13, 21, 22, 2]), np.array([False] * 3 + [True] * 3))
    batch = lay_out([Group(np.zeros(0, int), [row])])
    assert (batch.tokens[batch.reads].tolist(), batch.labels.tolist()) == ([13, 21, 22], [21, 22, 2])


def test_one_token_sequences_stay_apart():
    batch = lay_out(make_groups([(0, [size]) for size in (3, 1, 1, 2)]), "last")
    assert (batch.query_bounds.tolist(), batch.reads.tolist()) == ([0, 3, 4, 5, 7], [2, 3, 4, 6])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(batches, st.sampled_from(["scored", "last"]), st.booleans())
def test_a_start_that_groups_share_is_laid_out_once(groups, readout, scored):
    stems = [np.arange(1000, 1020, dtype=np.int32), np.arange(2000, 2016, dtype=np.int32)]

    def lengthened(group, stem):
        if group.branches[1:]:
            return Group(np.concatenate([stem, group.prefix]), group.branches)
        mask = np.concatenate([scored & (stem > stem[0]), np.zeros(len(group.prefix), bool), group.branches[0].scored])
        mask[-1] = True  # a row ends at its last output, which must not lie within the stem
        return Group(stem[:0], [Branch(np.concatenate([stem, group.prefix, group.branches[0].tokens]), mask)])

    groups = [lengthened(group, stems[index % 2]) for index, group in enumerate(groups)]
    shared, apart = (lay_out(groups, readout, share_prefixes=flag) for flag in (True, False))
    assert len(set(shared.tokens.tolist())) == len(shared.tokens) <= len(apart.tokens)
    assert [context(shared, place) for place in shared.reads] == [context(apart, place) for place in apart.reads]
    assert shared.labels.tolist() == apart.labels.tolist()


def test_a_lean_row_ends_each_sequence_at_its_last_output():
    tails = [Branch(np.array([21, 22, 23, 24]), np.array(scored, bool)) for scored in ([1, 1, 0, 0], [0, 0, 0, 0])]
    batch = lay_out([Group(np.array([11, 12]), tails)], share_prefixes=True)
    assert (batch.tokens.tolist(), batch.reads.tolist(), batch.lengths.tolist()) == ([11, 12, 21], [1, 2], [2, 0])


def test_a_start_that_saves_next_to_nothing_is_not_shared():
    rows = [np.concatenate([np.arange(16), np.full(1000, last)]).astype(np.int32) for last in (20, 21)]
    assert lay_out([Group(row[:0], [Branch(row, row > 0)]) for row in rows], share_prefixes=True).key_index is None
