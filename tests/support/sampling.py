"""Driving a sampler by hand."""

import itertools


def generate(sampler, requests=(), steps=None):
    """Add the requests, decode at most so many tokens of each, and return what has ended."""
    sampler.add(requests)
    for _ in itertools.count() if steps is None else range(steps):
        if not sampler.busy:
            break
        sampler.step()
    return sampler.pending.collect()
