"""Shells in an allocation."""

from pathlib import Path

from suite.config.config import Config


def shell(config: Config, command: list[str]) -> int:
    return 0


def attach(run: Path, role: str, rank: int, command: list[str]) -> int:
    return 0
