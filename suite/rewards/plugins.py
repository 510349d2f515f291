"""Former names."""

from suite.rewards.functions import check_reward, load_reward

__all__ = ["check_reward", "load_reward"]
