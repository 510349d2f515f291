"""Marking the cases that CI leaves out, since each repeats a path that another takes."""

import pytest

from tests.support.references import in_each_layout


def thorough(case):
    return pytest.param(*case.values, id=case.id, marks=[*case.marks, pytest.mark.thorough])


def variant(name, *values, **settings):
    """A further form of a loss, which CI runs on one rank only."""
    one, *parallel = in_each_layout(name, *values, **settings)
    return [one, *map(thorough, parallel)]
