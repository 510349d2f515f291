"""The commands."""

from launchers.cli.commands import main

__all__ = ["main"]
