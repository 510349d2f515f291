"""Former names."""

from suite.environments.tools import Tool
from suite.environments.tools import load_environment as Environments

__all__ = ["Environments", "Tool"]
