"""The groups that join workers of different pools."""

from suite.config.config import Config
from suite.config.placement import Pool

Member = tuple[str, int]  # a pool's name, and a rank in it


def links(config: Config) -> dict[str, list[Member]]:
    """Each link's members, in the order of their ranks on it."""
    found = {}
    if config.algorithm.samples and config.has_trainer and not config.inference:
        samplers = config.pool("rollout")
        if samplers.name != "train" and not config.has_failover(samplers):
            found["weights"] = [("train", 0), *_members(samplers)]
    if len(members := teacher_link(config)) > 1:
        found["teacher"] = members
    return found


def teacher_link(config: Config) -> list[Member]:
    """Hidden states travel on it. The trainer's ranks come last."""
    if not (config.algorithm.needs_teacher_states and config.has_trainer):
        return []
    teachers = [pool for pool in config.pools[1:] if config.teachers_in(pool)]
    return [member for pool in (*teachers, config.pools[0]) for member in _members(pool)]


def _members(pool: Pool) -> list[Member]:
    return [(pool.name, rank) for rank in range(pool.gpus)]
