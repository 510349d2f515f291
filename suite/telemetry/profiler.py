"""Having chosen ranks run chosen steps under torch's profiler."""

import contextlib
from collections.abc import Iterator

from suite.common.errors import RunError
from suite.config.config import Config
from suite.rpc.messages import Profile
from suite.rpc.workers import Workers


@contextlib.contextmanager
def profiled(config: Config, groups: list[tuple[Workers, str | None]], step: int) -> Iterator[None]:
    """The first of the `groups` is the run's own. The others are replicas, which may be lost meanwhile."""
    settings = config.tracking
    if step not in settings.profile_steps:
        yield
        return

    def tell(command: Profile) -> None:
        for workers, _ in groups:
            with contextlib.suppress(*([] if workers is groups[0][0] else [RunError])):
                chosen = [worker for worker in workers.all if worker.rank in settings.profile_ranks]
                sent = [workers.send(worker, command) for worker in chosen]
                workers.wait(sent, "profile", config.runtime.save_timeout, "save_timeout")

    tell(Profile(step, begin=True))
    yield
    tell(Profile(step, begin=False))
