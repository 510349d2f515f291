"""A probe that makes the built-in sampler the slowest part of a tiny run, without taking any CPU time."""

import time

from suite.rollout.sampler import Sampler

SECONDS_PER_TOKEN = 0.004


def install(folder):
    """A file `hold-sampling` in the folder stops it in the middle of its requests, and it then writes `held`."""
    step = Sampler.step

    def slowly(sampler):
        step(sampler)
        time.sleep(SECONDS_PER_TOKEN * (len(sampler._running) + 2))
        while (folder / "hold-sampling").exists() and sampler.busy:
            (folder / "held").touch()
            time.sleep(0.01)

    Sampler.step = slowly
