"""What happened to the rows that were not used exactly as written."""

import reprlib
from typing import Any

from msgspec import Struct

RowLocation = tuple[int, int]  # a file's index in its source, and a line

_SHOWN = 3
_MAX_REASONS = 20


class RowError(Exception):
    """A row cannot be used. Rows are counted by `reason`; `detail` has this row's value."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


def brief(value: Any) -> str:
    """A user's value, short and without control characters, for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel, shortener.maxlist = 60, 2, 12
    return shortener.repr(value)


class RowNotice(Struct):
    count: int
    first: list[tuple[RowLocation, str]]


class Tally(Struct):
    """Rows counted by reason. It holds no path, so that a cached one stays true for a copied file."""

    findings: dict[str, RowNotice] = {}

    def add(self, reason: str, place: RowLocation, detail: str = "") -> None:
        self.merge(Tally({reason: RowNotice(1, [(place, detail)])}))

    def merge(self, other: "Tally") -> None:
        for reason, finding in other.findings.items():
            has_room = reason in self.findings or len(self.findings) < _MAX_REASONS
            known = self.findings.setdefault(reason if has_room else "other reasons", RowNotice(0, []))
            known.count += finding.count
            known.first = (known.first + finding.first)[:_SHOWN]

    @property
    def total(self) -> int:
        return sum(finding.count for finding in self.findings.values())

    def lines(self, files: list[str], shown: int = _SHOWN) -> list[str]:
        """One sentence per reason, as in `2 rows: it has no answer. At a.jsonl:3, a.jsonl:9`."""
        lines = []
        for reason, finding in self.findings.items():
            places = [
                f"{files[file]}:{line}" + (f" ({detail})" if detail else "")
                for (file, line), detail in finding.first[:shown]
            ]
            more = ", ..." if finding.count > len(places) else ""
            rows = "1 row" if finding.count == 1 else f"{finding.count:,} rows"
            lines.append(f"{rows}: {reason}. At {', '.join(places)}{more}")
        return lines

    def earliest(self, files: list[str]) -> str:
        (file, line), detail, reason = min((*f.first[0], reason) for reason, f in self.findings.items())
        return f"{files[file]}:{line}: {RowError(reason, detail)}"
