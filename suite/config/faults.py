"""A config's faults, gathered so that one message names them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from suite.common.errors import ConfigError

_MOST = 40  # a file with more is no config, and suggesting a key for each would take long


class Faults:
    def __init__(self) -> None:
        self._lines: dict[str, None] = {}  # a shared key is read once for each role

    def add(self, error: ConfigError) -> None:
        self._lines |= dict.fromkeys(str(error).splitlines())
        if len(self._lines) >= _MOST:
            raise ConfigError("\n".join([*list(self._lines)[:_MOST], "There may be more."])) from None

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """A fault ends this block, and the reading goes on after it."""
        try:
            yield
        except ConfigError as error:
            self.add(error)

    def raise_any(self) -> None:
        if self._lines:
            raise ConfigError("\n".join(self._lines)) from None
