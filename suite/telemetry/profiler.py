"""Having chosen ranks run chosen steps under torch's profiler."""

import contextlib
from collections.abc import Iterator

from suite.config.config import Config
from suite.rpc.messages import Profile
from suite.rpc.workers import Workers


@contextlib.contextmanager
def profiled(config: Config, workers: Workers, step: int) -> Iterator[None]:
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
