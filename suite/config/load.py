"""From a document's flat keys and role blocks to a checked Config."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from suite.config import sections, swift
from suite.config.config import Config
from suite.config.consistency import check_together
from suite.config.data import DataSettings
from suite.config.document import Document, Key, read_document
from suite.config.online import RECIPES
from suite.config.placement import ROLES, Hardware, place
from suite.config.recipes import RecipeSettings
from suite.config.settings import Settings
from suite.config.slurm import SlurmSettings

S = TypeVar("S", bound=Settings)

SHARED: dict[str, type[Settings]] = {
    "run": sections.RunSettings,
    "runtime": sections.RuntimeSettings,
    "data": DataSettings,
    "model": sections.ModelSettings,
    "layout": sections.Layout,
    "batch": sections.BatchSettings,
    "optimizer": sections.OptimizerSettings,
    "lora": sections.LoraSettings,
    "paging": sections.PagingSettings,
}
ONLINE: dict[str, type[Settings]] = {"sampling": sections.SamplingSettings, "rewards": sections.RewardSettings}
HARDWARE = ("gpus", "nnodes", "slurm")
_ROLE_KEYS = {
    "rollout": ("sleep_level", *sections.SamplingSettings.model_fields),
    "teacher": ("teacher_model", "reward_model", "offload_teacher_model", *sections.TeacherSettings.model_fields),
}


class Entry(NamedTuple):
    key: Key  # as the user wrote it
    value: Any


Entries = dict[str, Entry]


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return from_document(read_document(path, overrides))


def from_document(document: Document) -> Config:
    top = _entries(document, (), document.values)
    blocks = {role: _entries(document, (role,), top.pop(role).value) for role in ROLES if role in top}
    top.pop("colocate_groups", None)
    train, rollout, teacher = (blocks.get(role, {}) for role in ROLES)
    recipe = _recipe(document, top | train)
    kinds = _kinds(RECIPES[recipe])
    known = {key for kind in kinds.values() for key in kind.model_fields} | set(HARDWARE)
    for role, key in (("rollout", "temperature"), ("teacher", "reward_model" if recipe == "ppo" else "teacher_model")):
        if role in blocks and key not in known:
            raise document.error((role,), f"recipe {recipe} has no {role} role. Remove the block, or change `recipe`.")
        if role == "teacher" and "model" in teacher:
            teacher[key] = teacher.pop("model")
    ignored = sorted({name for block in (top, *blocks.values()) for name in _foreign(document, block, known, recipe)})
    for role, own in _ROLE_KEYS.items():
        for name in (blocks.get(role, {}).keys() & known) - {*HARDWARE, *own}:
            raise document.error((role, name), f"`{name}` is not the {role} role's to set. Move it to the top level.")

    shared = {name: entry for name, entry in teacher.items() if name not in sections.TeacherSettings.model_fields}
    entries = _defaults(document, top | train) | top | train | rollout | shared | {"recipe": Entry((), recipe)}
    built: dict[str, Any] = {name: _build(document, kind, entries) for name, kind in kinds.items()}
    algorithm: RecipeSettings = built["algorithm"]
    roles = ["train", *["rollout"] * algorithm.samples, *["teacher"] * bool(algorithm.teachers)]
    if "teacher" in blocks and "teacher" not in roles:
        raise document.error(("teacher",), "the teacher block names no model. Add `model` to it, or remove it.")
    hardware = {role: _build(document, Hardware, top | blocks.get(role, {})) for role in roles}
    config = Config(
        name=document.name,
        notices=(f"These keys tune ms-swift and have no effect here: {', '.join(ignored)}.",) if ignored else (),
        pools=place(document, hardware, {role: _slurm(document, top, blocks.get(role, {})) for role in roles}),
        teacher=_build(document, sections.TeacherSettings, top | teacher) if algorithm.teachers else None,
        **built,
    )
    return check_together(document, config, {name: entry.key for name, entry in entries.items()})


def _kinds(recipe: type[RecipeSettings]) -> dict[str, type[Settings]]:
    """The groups of keys that a recipe takes, by their field in Config."""
    online = {
        name: ONLINE[name] for name, taken in (("sampling", recipe.online), ("rewards", recipe.rewarded)) if taken
    }
    return SHARED | {"algorithm": recipe} | online


def _entries(document: Document, block: Key, values: Any) -> Entries:
    """The keys of a block that are set, under their own names."""
    if not isinstance(values, dict):
        example = "{partition: gpu}" if block[-1] == "slurm" else "{gpus: 4}"
        raise document.error(block, f"`{'.'.join(block)}: {values}` must be a block of keys, such as {example}.")
    entries: Entries = {}
    for written, value in values.items():
        name, key = swift.ALIASES.get(written, str(written)), (*block, str(written))
        if value is None or (written, value) == ("task_type", "causal_lm"):
            continue
        if name in entries and entries[name].value != value:
            raise document.error(key, f"`{written}` and `{entries[name].key[-1]}` disagree. Keep one.")
        entries[name] = Entry(key, value)
    return entries


def _recipe(document: Document, entries: Entries) -> str:
    key, recipe = entries.get("recipe", Entry((), "sft"))
    if not isinstance(recipe, str) or recipe not in RECIPES:
        fix = _suggest(str(recipe), RECIPES) or "Choose another."
        raise document.error(key, f"`{key[-1]}: {recipe}` is not one of {', '.join(RECIPES)}. {fix}")
    return recipe


def _defaults(document: Document, entries: Entries) -> Entries:
    """Defaults that depend on other keys."""
    defaults: dict[str, Any] = {"output_dir": f"runs/{Path(document.name).stem}"}
    if "tuner_type" in entries and entries["tuner_type"].value == "lora":
        defaults["lr"] = 1e-4
    return {name: Entry((), value) for name, value in defaults.items()}


def _foreign(document: Document, entries: Entries, known: set[str], recipe: str) -> Iterator[str]:
    """Yield the keys that are accepted without effect, and refuse all other unknown ones."""
    for name, (key, value) in entries.items():
        if name in known:
            continue
        users = [
            other
            for other, kind in RECIPES.items()
            if any(name in group.model_fields for group in _kinds(kind).values())
        ]
        if name in swift.WITHOUT_EFFECT:
            yield name
        elif name in swift.UNSUPPORTED:
            accepted, fix = swift.UNSUPPORTED[name]
            if value not in accepted:
                raise document.error(key, f"`{'.'.join(key)}: {_show(value)}` is not supported. {fix}.")
        elif users:
            problem = f"`{name}` is a key of {', '.join(users)}, but the recipe is {recipe}."
            raise document.error(key, f"{problem} Set `recipe`, or remove the key.")
        elif name in SlurmSettings.model_fields:
            raise document.error(key, f"`{name}` belongs in a slurm block: write `slurm: {{{name}: {value}}}`.")
        elif isinstance(value, dict) and value.keys() & set(HARDWARE):
            fix = f"The roles are {', '.join(ROLES)}. {_suggest(name, ROLES)}"
            raise document.error(key, f"unknown role `{'.'.join(key)}`. {fix}".strip())
        else:
            fix = _suggest(name, {*known, *ROLES, "colocate_groups"}) or "docs/configuration.md lists the keys."
            raise document.error(key, f"unknown key `{'.'.join(key)}` (value {_show(value)}). {fix}")


def _slurm(document: Document, *layers: Entries) -> SlurmSettings:
    entries: Entries = {}
    for layer in layers:
        if "slurm" in layer:
            entries |= _entries(document, *layer["slurm"])
    for name in entries.keys() - SlurmSettings.model_fields:
        fix = _suggest(name, SlurmSettings.model_fields) or f"The keys are {', '.join(SlurmSettings.model_fields)}."
        raise document.error(entries[name].key, f"unknown key `{'.'.join(entries[name].key)}`. {fix}")
    return _build(document, SlurmSettings, entries)


def _build(document: Document, kind: type[S], entries: Entries) -> S:
    mine = {name: entry for name, entry in entries.items() if name in kind.model_fields}
    try:
        return kind(**{name: entry.value for name, entry in mine.items()})
    except ValidationError as failure:
        raise _explain(document, failure.errors()[0], mine) from None


def _explain(document: Document, error: Mapping[str, Any], entries: Entries) -> Exception:
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    if not error["loc"]:
        return document.error((), f"{reason}.")
    name = str(error["loc"][0])
    if name not in entries:
        return document.error((), f"`{name}` is missing. Add it; `hetsuite init` lists examples.")
    key, value = entries[name]
    return document.error(key, f"`{'.'.join(key)}: {_show(value)}` cannot be used: {reason}.")


def _suggest(name: str, choices: Iterable[str]) -> str:
    common = {"learning_rate": "lr", "max_steps": "train_iters", "model_name_or_path": "model"}
    close = difflib.get_close_matches(common.get(name, name.lower()), sorted(choices), n=1)
    return f"Did you mean `{close[0]}`?" if close else ""


def _show(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text and text.isprintable() and len(text) < 200 else repr(text[:200])
