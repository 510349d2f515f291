"""Which roles share which GPUs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from suite.config.document import Document, Key
from suite.config.entries import Entries, build, read_entries, suggest
from suite.config.faults import Faults
from suite.config.settings import Count, Natural, Settings
from suite.config.slurm import JOB_KEYS, SlurmSettings, seconds

ROLES = ("train", "rollout", "teacher", "judge")  # each of several `teachers` may be one too, as `teacher.NAME`


def role_order(role: str) -> tuple[int, str]:
    return ROLES.index(role.partition(".")[0]), role


def block_of(role: str) -> Key:
    """Where a config file has its keys."""
    _, named, name = role.partition(".")
    return ("teachers", name) if named else (role,)


def has_hardware(document: Document, role: str) -> bool:
    """Whether it asks for a place of its own, in its block or in `colocate_groups`."""
    groups = document.values.get("colocate_groups")
    grouped = isinstance(groups, list) and any(isinstance(group, list) and role in group for group in groups)
    return grouped or any(document.get(*block_of(role), key) is not None for key in ("gpus", "nnodes", "slurm"))


class Hardware(Settings):
    """What one role asks for."""

    gpus: Natural | None = None  # A role's GPUs over all its nodes. Unset: 1.
    nnodes: Count | None = None  # The nodes that they are spread over evenly. Unset: the fewest that fit.


class Pool(Settings):
    """A set of GPUs: one process on each, hosting every role of the pool."""

    roles: tuple[str, ...]
    gpus: Count
    nnodes: Count | None
    slurm: SlurmSettings

    @property
    def name(self) -> str:
        return self.roles[0]


def shared_variables(pools: Sequence[Pool]) -> dict[str, str]:
    """The part of `slurm.env` on which all pools agree. The controller gets it too."""
    first = pools[0].slurm.env
    return {name: value for name, value in first.items() if all(pool.slurm.env.get(name) == value for pool in pools)}


def build_slurm(document: Document, entries: Entries) -> SlurmSettings:
    known = SlurmSettings.model_fields
    faults = Faults()
    for name, entry in entries.items():
        if name not in known:
            fix = suggest(name, known) or f"The keys are {', '.join(known)}."
            faults.add(document.error(entry.key, f"unknown key `{'.'.join(entry.key)}`. {fix}"))
    with faults.gathered():
        settings = build(document, SlurmSettings, entries)
    faults.raise_any()
    return settings


def place(document: Document, hardware: Mapping[str, Hardware], slurm: Mapping[str, SlurmSettings]) -> tuple[Pool, ...]:
    """The pools of the roles in `hardware`, the train pool first."""
    groups = [[role for role in group if role in hardware] for group in _colocate_groups(document, hardware)]
    groups = [group for group in groups if group]
    grouped = {role for group in groups for role in group}
    groups += [[role] for role in hardware if role not in grouped and not _joins_trainer(document, role)]
    train = next(group for group in groups if "train" in group)
    train += [role for role in hardware if role not in grouped and _joins_trainer(document, role)]
    shared = _job_keys(document, slurm)
    slurm = {role: settings.model_copy(update=shared) for role, settings in slurm.items()}
    pools = [_pool(document, sorted(group, key=role_order), hardware, slurm) for group in groups]
    return tuple(sorted(pools, key=lambda pool: role_order(pool.name)))


def _joins_trainer(document: Document, role: str) -> bool:
    return role != "train" and not has_hardware(document, role)


def _job_keys(document: Document, slurm: Mapping[str, SlurmSettings]) -> dict[str, Any]:
    """The keys that hold for the whole job, whichever role sets them."""
    shared = {}
    for key in JOB_KEYS:
        values = {getattr(settings, key) for settings in slurm.values() if key in settings.model_fields_set}
        if len(values) > 1:
            problem = f"the roles have different `slurm.{key}` ({', '.join(sorted(map(str, values)))})"
            raise document.error(("slurm", key), f"{problem}, but it holds for the whole job. Set it once, at the top.")
        if values:
            shared[key] = values.pop()
    if "time" in shared and shared.get("signal_lead", 0) >= seconds(shared["time"]):
        problem = (
            f"`slurm.signal_lead: {shared['signal_lead']}` seconds leave nothing of `slurm.time: {shared['time']}`"
        )
        raise document.error(("slurm", "signal_lead"), f"{problem}. Lower it, or leave it out.")
    return shared


def _colocate_groups(document: Document, present: Iterable[str]) -> list[list[str]]:
    known = list(dict.fromkeys([*ROLES, *present]))
    groups = document.values.get("colocate_groups") or []

    def refuse(problem: str) -> Exception:
        return document.error(("colocate_groups",), f"`colocate_groups: {groups}` {problem}")

    if not isinstance(groups, list) or not all(isinstance(group, list) for group in groups):
        raise refuse("must be a list of lists of roles, such as [[train, rollout]].")
    seen: set[str] = set()
    for group in groups:
        for role in group:
            if role not in known:
                raise refuse(f"names the unknown role {role!r}. The roles are {', '.join(known)}.")
            if role in seen:
                raise refuse(f"names {role} twice. A role can be in one group only.")
            seen.add(role)
        if len(group) < 2:
            raise refuse("has a group of fewer than two roles. Name two or more, or remove the group.")
    return groups


def _pool(
    document: Document, roles: list[str], hardware: Mapping[str, Hardware], slurm: Mapping[str, SlurmSettings]
) -> Pool:
    def agreed(key: tuple[str, ...], values: Mapping[str, Any]) -> Any:
        """The one value of a key in this pool. A role's own block beats what the others inherit."""
        own = {role: value for role, value in values.items() if document.get(*block_of(role), *key) is not None}
        if len(set(own.values())) > 1:
            found = " and ".join(f"{role}.{'.'.join(key)} is {value}" for role, value in own.items())
            problem = f"{found}, but colocated roles share one pool. Make them equal, or run the roles apart."
            raise document.error((*block_of(roles[-1]), *key), problem)
        return next(iter((own or values).values()))

    for role in roles:
        if hardware[role].gpus == 0:
            raise document.error(
                (*block_of(role), "gpus"), f"`gpus: 0` leaves the {role} role no device. Give it 1 or more."
            )
    gpus = agreed(("gpus",), {role: hardware[role].gpus for role in roles}) or 1
    nnodes = agreed(("nnodes",), {role: hardware[role].nnodes for role in roles})
    request = {
        key: agreed(("slurm", key), {role: getattr(slurm[role], key) for role in roles})
        for key in SlurmSettings.model_fields.keys() - {"env"}
    }
    request["env"] = _variables(document, roles, slurm)
    most = request["gpus_per_node"]
    if nnodes and gpus % nnodes:
        problem = f"{gpus} `gpus` of {roles[0]} do not divide over `nnodes: {nnodes}`. Use a multiple of {nnodes}."
        raise document.error((*block_of(roles[0]), "gpus"), problem)
    if nnodes and most and gpus // nnodes > most:
        problem = f"{gpus} `gpus` of {roles[0]} do not fit `nnodes: {nnodes}` with `slurm.gpus_per_node: {most}`."
        raise document.error((*block_of(roles[0]), "gpus"), f"{problem} Raise `nnodes`, or leave it out.")
    return Pool(roles=tuple(roles), gpus=gpus, nnodes=nnodes, slurm=SlurmSettings(**request))


def _variables(document: Document, roles: list[str], slurm: Mapping[str, SlurmSettings]) -> dict[str, str]:
    """A role's `env` adds to the top level's, variable by variable."""
    own: dict[str, str] = {}
    for role in roles:
        if document.get(*block_of(role), "slurm", "env") is None:
            continue
        for name, value in slurm[role].env.items():
            if own.setdefault(name, value) != value:
                problem = f"{' and '.join(roles)} give {name} different values, but colocated roles share one process"
                raise document.error((*block_of(role), "slurm", "env", name), f"{problem}. Make them equal.")
    top = read_entries(document, ("slurm",), document.values.get("slurm") or {})
    return build(document, SlurmSettings, top).env | own
