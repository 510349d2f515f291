"""Random batches for the property tests. Every token id is unique, so it tells where it came from."""

import itertools

import numpy as np
from hypothesis import strategies as st

from suite.batch.groups import Branch, Group


def make_groups(shapes, seed=0):
    ids, random = itertools.count(1), np.random.default_rng(seed)

    def tokens(size):
        return np.array([next(ids) for _ in range(size)], np.int32)

    def branch(size, prefix):
        scored = random.random(size) < 0.7
        scored[0] &= prefix > 0
        return Branch(tokens(size), scored)

    return [Group(tokens(prefix), [branch(size, prefix) for size in sizes]) for prefix, sizes in shapes]


_shape = st.tuples(st.integers(0, 12), st.lists(st.integers(1, 15), min_size=1, max_size=6))
batches = st.builds(make_groups, st.lists(_shape, min_size=1, max_size=10), st.integers(0, 99))
