import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.batch.groups import Branch, Group, branches
from suite.batch.microbatch import lay_out
from suite.batch.packing import PackingLimits, TokenCosts, pack, whole_slices
from suite.models.families import read_architecture
from tests.support.groups import batches, make_groups

limits = st.builds(
    PackingLimits,
    st.integers(1, 80),
    st.none() | st.integers(1, 5),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([TokenCosts(), TokenCosts(0.3, 2)]),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(batches, limits)
def test_invariants(groups, limits):
    packed = pack(whole_slices(groups), limits)
    assert len(packed) == limits.ranks
    assert len({len(own) for own in packed}) == 1 and len(packed[0]) % limits.multiple == 0

    owners, places = [group for group in groups for _ in group.branches], []
    for microbatch in (microbatch for own in packed for microbatch in own):
        sequences = len(microbatch) if limits.whole_groups else sum(len(part.places) for part in microbatch)
        assert sum(part.tokens for part in microbatch) <= limits.tokens or sequences == 1
        assert sequences <= (limits.sequences or sequences)
        for part in microbatch:
            assert not limits.whole_groups or part.group is owners[part.first]
            for place, branch in zip(part.places, part.group.branches, strict=True):
                assert branch is branches(groups)[place] and part.group.prefix is owners[place].prefix
                places.append(place)
    assert sorted(places) == list(range(len(owners)))


def test_a_prompt_is_repeated_only_when_its_group_does_not_fit():
    def tokens(budget):
        return [
            [part.tokens for part in microbatch]
            for microbatch in pack(whole_slices(make_groups([(10, [5] * 4)])), PackingLimits(budget))[0]
        ]

    assert tokens(30) == [[30]]
    assert tokens(20) == [[20], [20]]


def test_ranks_get_equal_work():
    packed = pack(
        whole_slices(make_groups([(0, [size]) for size in (8, 7, 6, 5, 4, 3, 2, 1)])), PackingLimits(100, ranks=2)
    )
    assert [sum(part.tokens for part in own[0]) for own in packed] == [18, 18]


def test_a_long_sequence_counts_for_more_than_its_tokens():
    """Attention doubles the work of the long one: 100 + 100, against 10 + 1 for each short one."""
    groups = make_groups([(0, [100])] + [(0, [10])] * 18)
    packed = pack(whole_slices(groups), PackingLimits(1000, ranks=2, costs=TokenCosts(key=1 / 50)))
    assert [sum(part.tokens for part in own[0]) for own in packed] == [100, 180]


def test_costs_are_in_proportion_to_the_counted_arithmetic(tiny_model):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), attn_implementation="eager")

    def flops(module, length):
        with FlopCounterMode(display=False) as counter:
            module(torch.zeros(1, length, dtype=torch.long))
        return counter.get_total_flops()

    one, two = flops(model.model, 1), flops(model.model, 2)  # eager attention takes every key for every token
    key = (two - 2 * one) / 2
    costs = TokenCosts.of(read_architecture(tiny_model()))
    assert (costs.key, costs.output) == pytest.approx((key / (one - key), (flops(model, 1) - one) / (one - key)), 1e-3)


def test_a_sequence_beyond_the_sharing_limit_is_laid_out_whole_and_alone():
    prefix = np.arange(20, dtype=np.int32)

    def group(*sizes):
        return Group(prefix, [Branch(np.full(size, size, np.int32), np.ones(size, bool)) for size in sizes])

    limits = PackingLimits(200, whole_groups=True, costs=TokenCosts(sharing_limit=25))
    ((slices,),) = pack(whole_slices([group(2, 6), group(3, 5), group(7)]), limits)
    assert [(part.first, part.tokens) for part in slices] == [(0, 22 + 26), (2, 20 + 3 + 5), (4, 27)]
    batch = lay_out([part.group for part in slices], share_prefixes=True)
    assert np.diff(batch.query_bounds).tolist() == [22, 26, 20, 2, 4, 27]
    assert np.diff(batch.key_bounds).tolist() == [22, 26, 20, 22, 24, 27]
    assert batch.labels.tolist() == [size for size in (2, 6, 3, 5, 7) for _ in range(size)]
    assert batch.positions[batch.reads[:8]].tolist() == [19, 20, *range(19, 25)]
    assert batch.group_sizes.tolist() == [2, 2, 1]
