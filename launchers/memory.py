"""The memory that a run will need."""

from suite.config.config import Config
from suite.config.placement import Pool


def host_bytes(config: Config, pool: Pool, nodes: int) -> int:
    """What each of the pool's nodes needs."""
    return 4 << 30
