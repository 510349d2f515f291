"""Tools and environments for the tests."""

import asyncio
import itertools
import os
import signal
import time
from pathlib import Path
from typing import Literal


def add(a: int, b: int = 1, unit: Literal["m", "s"] = "m"):
    """Add two numbers.

    Args:
        a: The first,
            on two lines.
        b: The second.
        unit: Of both.
    """
    return {"sum": a + b}


async def act(how):
    if how == "raise":
        raise KeyError("no such thing")
    if how == "crash":
        os._exit(3)
    if how == "pause":
        breakpoint()
    if how == "resist":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    while how in ("spin", "resist"):
        time.sleep(0.05)
    await asyncio.sleep(600 * (how == "hang"))
    return "\ud800" if how == "garble" else how


def meet(folder: str, count: int):
    """Return once `count` calls are under way together."""
    Path(folder, str(os.getpid())).touch()
    while len(list(Path(folder).iterdir())) < count:
        time.sleep(0.01)
    return "met"


class Counting:
    """It lasts two or three turns, and pays for each by its length. Some episodes of a prompt open differently."""

    endings = itertools.cycle(["", "", "!?"])

    def reset(self, answer, seed):
        self.left = 2 + seed % 2
        return answer + next(self.endings)

    def step(self, action):
        if action in ("raise", "crash", "hang"):
            asyncio.run(act(action))
        self.left -= 1
        return None if action == "forget" else (f"{self.left} left", len(action) / 10, not self.left)
