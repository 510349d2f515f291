"""Former names."""

from suite.environments.toolbox import Outcome

__all__ = ["Outcome"]
