"""torch's profiler around chosen steps, on chosen ranks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from suite.rpc.messages import Profile

if TYPE_CHECKING:
    from suite.config.config import Config
    from suite.rpc.workers import Workers


@contextlib.contextmanager
def profiled(config: "Config", workers: "Workers", step: int) -> Iterator[None]:
    """The controller's side, around each step."""
    settings = config.tracking
    if step not in settings.profile_steps:
        yield
        return

    def tell(command: Profile) -> None:
        sent = [workers.send(worker, command) for worker in workers.all if worker.rank in settings.profile_ranks]
        workers.wait(sent, "profile", config.runtime.save_timeout, "save_timeout")

    tell(Profile(step, begin=True))
    yield
    tell(Profile(step, begin=False))


class Profiler:
    """A worker's side. It runs from when it is made."""

    def __init__(self, gpu: bool) -> None:
        from torch.profiler import ProfilerActivity, profile

        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if gpu else [ProfilerActivity.CPU]
        self._profile = profile(activities=activities)
        self._profile.start()

    def label(self, name: str) -> contextlib.AbstractContextManager[object]:
        from torch.profiler import record_function

        return record_function(name)

    def save(self, path: Path) -> None:
        self._profile.stop()
        path.parent.mkdir(exist_ok=True)
        self._profile.export_chrome_trace(str(path))
