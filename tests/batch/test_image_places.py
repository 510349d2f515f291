import numpy as np
import pytest

from suite.batch.groups import Branch, Group, Image
from suite.batch.microbatch import lay_out
from suite.batch.packing import TokenCosts, whole_slices

STEM = list(range(1, 21))


def image(digest, grid=(2, 3)):
    return Image("/a.png", digest, (30, 20), tokens=6, patches=24, grid=grid)


def group(picture, *answers):
    prefix = np.array([*STEM, *[picture.mark] * picture.tokens, 7], np.int32)
    branches = [Branch(np.array(each, np.int32), np.ones(len(each), bool)) for each in answers]
    return Group(prefix, branches, images=(picture,))


def test_images_with_the_same_mark_are_not_shared():
    first, second = image("12345678a"), image("12345678b")
    assert first.mark == second.mark
    groups = [group(first, [8, 9], [9, 8]), group(second, [8, 9], [9, 8])]
    images = lay_out(groups, share_prefixes=True).images
    assert [images.distinct[each.number] for each in images.placed] == [first, second]
    assert [each.keys[:20].tolist() for each in images.placed] == [list(range(20))] * 2


def test_groups_share_an_image_that_they_start_with():
    batch = lay_out([group(image("ffffffff"), [8, 9], [9, 8])] * 2, share_prefixes=True)
    (placed,) = batch.images.placed
    assert placed.places.tolist() == list(range(20, 26))
    assert batch.tokens.min() == 0


def test_positions_count_rows_and_columns_and_reach_the_branches():
    positions = lay_out([group(image("00000000"), [8, 9], [5, 6, 7])]).images.positions
    assert positions[:, 19:].tolist() == [
        [19, 20, 20, 20, 20, 20, 20, 23, 24, 24, 25],
        [19, 20, 20, 20, 21, 21, 21, 23, 24, 24, 25],
        [19, 20, 21, 22, 20, 21, 22, 23, 24, 24, 25],
    ]


def test_an_image_that_is_lost_cut_or_scored_is_an_error():
    whole = group(image("00000000"), [8, 9])
    with pytest.raises(ValueError, match="not among its `images`"):
        lay_out([Group(whole.prefix, whole.branches)])
    with pytest.raises(ValueError, match="only some of the tokens"):
        lay_out([Group(whole.prefix[22:], whole.branches, images=whole.images)])
    with pytest.raises(ValueError, match="cannot be scored"):
        lay_out([Group(whole.prefix[:1], [Branch(whole.prefix, whole.prefix < 0)], images=whole.images)])


def test_packing_counts_the_tower_once_for_a_group():
    (both,) = whole_slices([group(image("00000000"), [8], [9])])
    assert both.cost(TokenCosts(patch=0.5)) == both.cost(TokenCosts()) + 12
