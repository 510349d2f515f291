"""Which phase this process is in. The controller and the workers mark theirs in the same way."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Time inside a nested phase counts for the inner one alone. Each thread has its own."""
    yield


def count(name: str, amount: int) -> None:
    """Add to a counter of the current step, such as `paged_bytes`."""
