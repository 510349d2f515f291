"""The reward of the example with images. `colour` and `shape` are columns of the rows."""

import re

COLOURS = {"red", "green", "blue", "yellow"}
SHAPES = {"circle", "square", "triangle"}


def names_both(completions, colour, shape, **_):
    """Half for the colour and half for the shape. Naming several of either earns nothing for it."""
    rewards = []
    for completion, right_colour, right_shape in zip(completions, colour, shape, strict=True):
        words = set(re.findall(r"[a-z]+", completion[-1]["content"].lower()))
        rewards.append(((words & COLOURS == {right_colour}) + (words & SHAPES == {right_shape})) / 2)
    return rewards
