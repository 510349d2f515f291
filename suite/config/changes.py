"""Changes to one pool's settings: applying them to a config, and writing them as overrides."""

from collections.abc import Iterator
from typing import Any

from suite.config.config import Config
from suite.config.placement import Pool
from suite.config.sections import Layout

Changes = dict[str, Any]  # keys and their new values; `gpus` is the pool's

_SAMPLING_ROLES = ("rollout", "judge")
PAGED = {
    "offload_model": "train",
    "offload_optimizer": "train",
    "offload_teacher_model": "teacher",
    "sleep_level": "rollout",
}


def with_changes(config: Config, pool: Pool, changes: Changes) -> tuple[Config, Pool]:
    def changed(section: Any) -> Any:
        own = {key: value for key, value in changes.items() if section and key in type(section).model_fields}
        return section.model_copy(update=own) if own else section

    pool = changed(pool)
    sections = ["paging", "judge" if sampling_role(pool) == "judge" else "vllm"]
    sections += {"train": ["layout", "batch", "optimizer"], "teacher": ["teacher"]}.get(layout_role(pool), [])
    update = {name: changed(getattr(config, name)) for name in sections}
    update["named_teachers"] = {
        role: changed(own) if role == layout_role(pool) else own for role, own in config.named_teachers.items()
    }
    pools = tuple(pool if set(other.roles) & set(pool.roles) else other for other in config.pools)
    return config.model_copy(update=update | {"pools": pools}), pool


def overrides(config: Config, pool: Pool, changes: Changes) -> Iterator[str]:
    """Each in the block that wins over the others."""
    layout: Layout | None = config.pool_layout(pool)
    vllm = config.judge if sampling_role(pool) == "judge" else config.vllm
    sections = (pool, layout, config.batch, config.optimizer, config.paging, vllm)
    for key, value in changes.items():
        if value == next(getattr(section, key) for section in sections if hasattr(section, key)):
            continue
        text = "null" if value is None else str(value).lower()
        if key in ("gpus", "nnodes"):
            yield from (f"{_block(role)}{key}={text}" for role in pool.roles)
        else:
            yield f"{_block(_role(pool, key))}{key}={text}"
    if changes["gpus"] != pool.gpus and len(pool.roles) > 1:
        yield f"colocate_groups=[[{','.join(pool.roles)}]]"


def _role(pool: Pool, key: str) -> str:
    if key in PAGED:
        return PAGED[key] if PAGED[key] in pool.roles else ""
    return sampling_role(pool) if "vllm" in key else layout_role(pool)


def _block(role: str) -> str:
    """What comes before a key of that role."""
    return role and f"{role.replace('teacher.', 'teachers.')}."


def layout_role(pool: Pool) -> str:
    """The one whose block gives the pool its layout, if it has one."""
    return next((role for role in ("train", *pool.roles) if role in pool.roles and role not in _SAMPLING_ROLES), "")


def sampling_role(pool: Pool) -> str:
    return next((role for role in _SAMPLING_ROLES if role in pool.roles), "")


def paged_as(role: str) -> str:
    """The role whose paging key holds for it."""
    return role if role in ("train", "rollout") else "teacher"
