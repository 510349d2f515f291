"""Site profiles: a cluster's settings, kept in one file and laid under each config."""

import os
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.config.document import Document, Key, read_document
from suite.config.entries import Entries, build, read_entries, suggest
from suite.config.load import from_document
from suite.config.placement import ROLES, build_slurm
from suite.config.sections import RuntimeSettings
from suite.config.settings import absolute
from suite.config.slurm import JOB_KEYS, SlurmSettings

SITE_VARIABLE = "HETSUITE_SITE"
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "slurm" if (_PACKAGE / "slurm").is_dir() else _PACKAGE.parent / "slurm"  # a wheel, or a checkout
_ENDINGS = (".yaml", ".yml")


def find_site(site: str | None) -> Path | None:
    """By its path or name. With neither: $HETSUITE_SITE, or else the user's profile named default."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hetsuite" / "sites"
    known = {path.stem: path for folder in (SHIPPED, own) for end in _ENDINGS for path in folder.glob(f"*{end}")}
    name = site or os.environ.get(SITE_VARIABLE)
    if not name or name == "none":
        return None if name else known.get("default")
    if name in known:
        return known[name]
    if (path := absolute(Path(name))).is_file():
        return path
    source = f"--site {name}" if site else f"{SITE_VARIABLE}={name}"
    fix = suggest(Path(name).stem, known) or f"Give a YAML file, or one of {', '.join(sorted(known))}."
    raise ConfigError(f"{source} is neither a file nor a profile's name. {fix} Your own profiles go in {own}.")


def lay_under(document: Document, path: Path) -> None:
    """Add the profile's keys where the user has none. Its blocks apply to pools, and never make one."""
    profile = read_document(path)
    top = read_entries(profile, (), profile.values)
    shared = _slurm_block(profile, top)
    blocks = {role: read_entries(profile, (role,), top.pop(role).value) for role in ROLES if role in top}
    own = {role: _slurm_block(profile, block) for role, block in blocks.items()}
    for name, entry in (item for block in (top, *blocks.values()) for item in block.items()):
        if len(entry.key) > 1 or name not in RuntimeSettings.model_fields:
            raise profile.error(entry.key, _misplaced(name, entry.key))
    build(profile, RuntimeSettings, top)

    def users(*key: str, roles: tuple[str, ...]) -> bool:
        return any(_written(document.values, (*block, *key)) for block in ((), *zip(roles)))

    added: list[tuple[Key, Key, Any]] = []  # where it goes, where it is from, and the value
    for pool in from_document(document).pools:
        layers = shared, own.get(pool.name, {})
        for name, (key, value) in (item for layer in layers for item in layer.items()):
            target: Key = (pool.name, "slurm", name)
            if name == "env":
                unset = [variable for variable in value if not users("slurm", name, variable, roles=pool.roles)]
                added += [((*target, variable), (*key, variable), value[variable]) for variable in unset]
            elif not users("slurm", name, roles=ROLES if name in JOB_KEYS else pool.roles):
                added.append((target, key, value))
    added += [(key, key, value) for key, value in top.values() if not users(*key, roles=("train",))]
    for target, key, value in added:
        document.override(target, value)
        document.origins[target] = profile.where(key)


def _written(values: Any, key: Key) -> bool:
    """Also as null, which takes the profile's value away."""
    return not key or (isinstance(values, dict) and key[0] in values and _written(values[key[0]], key[1:]))


def _slurm_block(profile: Document, block: Entries) -> Entries:
    """Take it out of `block`, checked."""
    entries = read_entries(profile, *block.pop("slurm")) if "slurm" in block else {}
    build_slurm(profile, entries)
    return entries


def _misplaced(name: str, key: Key) -> str:
    if name in SlurmSettings.model_fields:
        return f"`{name}` belongs in a slurm block. Indent it under `slurm:`."
    fix = suggest(name, ("slurm", *ROLES, *RuntimeSettings.model_fields)) if len(key) == 1 else ""
    allowed = f"`slurm` blocks, at the top or under a role, and at the top {', '.join(RuntimeSettings.model_fields)}"
    return f"a site profile cannot set `{'.'.join(key)}`. {fix or f'It holds {allowed}.'}"
