"""Site profiles: a cluster's settings, kept in one file and laid under each config."""

import os
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.config.document import Document, Key, read_document
from suite.config.entries import Entries, Entry, build, read_entries, suggest
from suite.config.load import from_document
from suite.config.placement import ROLES, block_of, build_slurm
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
    if not name:
        return known.get("default")
    if name == "none":
        return None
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
    for block in (top, *blocks.values()):
        for name, entry in block.items():
            if len(entry.key) > 1 or name not in RuntimeSettings.model_fields:
                raise profile.error(entry.key, _misplaced(name, entry.key))
    build(profile, RuntimeSettings, top)

    def set_by_user(*key: str, roles: tuple[str, ...]) -> bool:
        return _written(document.values, key) or any(
            _written(document.values, (*block_of(role), *key)) for role in roles
        )

    added: list[tuple[Key, Entry]] = []  # where it goes, and the profile's entry
    for pool in from_document(document).pools:
        for name, entry in (*shared.items(), *own.get(pool.name.partition(".")[0], {}).items()):
            target: Key = (*block_of(pool.name), "slurm", name)
            if name == "env":
                for variable, value in entry.value.items():
                    if not set_by_user("slurm", "env", variable, roles=pool.roles):
                        added.append(((*target, variable), Entry((*entry.key, variable), value)))
            elif not set_by_user("slurm", name, roles=ROLES if name in JOB_KEYS else pool.roles):
                added.append((target, entry))
    added += [(entry.key, entry) for entry in top.values() if not set_by_user(*entry.key, roles=("train",))]
    for target, entry in added:
        document.override(target, entry.value)
        document.origins[target] = profile.where(entry.key)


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
