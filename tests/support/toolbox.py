"""A Toolbox for tests that are not async."""

import contextlib
from pathlib import Path

from suite.common.event_loop import EventLoop
from suite.config.sampling import SamplingSettings
from suite.environments.toolbox import Toolbox
from suite.environments.toolkit import describe_tools


class _Started:
    """Each method returns a future."""

    def __init__(self, toolbox, loop):
        self._toolbox, self._loop = toolbox, loop

    def __getattr__(self, name):
        return lambda *arguments: self._loop.start(getattr(self._toolbox, name)(*arguments))


@contextlib.contextmanager
def open_toolbox(folder=Path("unused"), **keys):
    settings = SamplingSettings(**keys)
    toolbox = Toolbox(settings, describe_tools(settings), folder)
    with contextlib.closing(toolbox), contextlib.closing(EventLoop()) as loop:
        yield _Started(toolbox, loop)
