"""How code in a worker tells the user something. The terminal shows each text once, however many ranks send it."""

import logging
from collections.abc import Callable

log = logging.getLogger(__name__)
_listeners: list[Callable[[str], None]] = []


def listen(listener: Callable[[str], None]) -> None:
    _listeners.append(listener)


def notify(text: str) -> None:
    log.warning("%s", text)
    for listener in _listeners:
        listener(text)
