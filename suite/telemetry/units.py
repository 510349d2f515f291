"""Numbers and times as the report writes them."""

import math


def duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size * (2 if size > 1 else 1):
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1000)} ms" if seconds else "0 s"


def number(value: float) -> str:
    """To three digits, and with no exponent unless it is tiny or huge."""
    if 1e-4 <= abs(value) < 1e9:
        return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return f"{value:.3g}"


def time_unit(seconds: float) -> tuple[float, str]:
    """The seconds in the unit that suits an axis of this length, and its name."""
    if seconds > 7200:
        return 3600, "h"
    return (60, "min") if seconds > 300 else (1, "s")
