"""From a document's flat keys and role blocks to a checked Config."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from suite.common.secrets import HIDDEN, holds_secret
from suite.config import sections, swift
from suite.config.config import Config
from suite.config.consistency import check_together
from suite.config.data import DataSettings
from suite.config.document import Document, read_document
from suite.config.entries import Entries, Entry, build, read_entries, show, suggest
from suite.config.faults import Faults
from suite.config.inference import Inference, without_trainer
from suite.config.judge import JudgeSettings
from suite.config.method import MethodSettings
from suite.config.online import RECIPES
from suite.config.placement import ROLES, Hardware, build_slurm, has_hardware, place
from suite.config.recipes import RecipeSettings
from suite.config.rewards import RewardSettings
from suite.config.role_blocks import HARDWARE, take_judge, take_teachers
from suite.config.sampling import SamplingSettings
from suite.config.settings import Settings
from suite.config.slurm import SlurmSettings
from suite.config.tracking import TrackingSettings
from suite.config.translate import translate
from suite.config.validation import ValidationSettings
from suite.config.vllm import VllmSettings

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
    "tracking": TrackingSettings,
    "method": MethodSettings,
}
_ROLE_KEYS = {
    "rollout": ("sleep_level", *SamplingSettings.model_fields, *VllmSettings.model_fields),
    "teacher": ("teacher_model", "reward_model", "offload_teacher_model", *sections.TeacherSettings.model_fields),
}


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return from_document(read_document(path, overrides))


def from_document(document: Document, inference: Inference | None = None) -> Config:
    top = read_entries(document, (), document.values)
    faults = Faults()
    judge, teachers = take_judge(document, top, faults), take_teachers(document, top, faults)
    blocks = {role: read_entries(document, (role,), top.pop(role).value) for role in ROLES if role in top}
    top.pop("colocate_groups", None)
    train, rollout, teacher = (blocks.get(role, {}) for role in ("train", "rollout", "teacher"))
    _set_custom_recipe_aside(document, top, train)
    recipe = _recipe(document, top | train)
    if "model" in teacher:
        teacher[RECIPES[recipe].teacher_block_model] = teacher.pop("model")
    if inference:
        recipe = inference.adapt(recipe, top, blocks)
        teacher = blocks.get("teacher", {})
        teachers = teachers if "teacher_models" in top else {}
    notices = translate(document, top, blocks, recipe, faults)
    if ignored := _check_names(document, top, blocks, recipe, faults):
        notices.append(f"These keys tune ms-swift and have no effect here: {', '.join(ignored)}.")

    shared = {name: entry for name, entry in teacher.items() if name not in sections.TeacherSettings.model_fields}
    entries = _defaults(document, top | train) | top | train | rollout | shared | {"recipe": Entry((), recipe)}
    built: dict[str, Any] = {}
    for name, kind in sections_of(RECIPES[recipe]).items():
        with faults.gathered():
            built[name] = build(document, kind, entries)
    for block in (train, *(block for role, block in blocks.items() if role != "train"), judge, *teachers.values()):
        with faults.gathered():
            build(document, Hardware, top | block)
        with faults.gathered():
            _slurm(document, top, block)
    faults.raise_any()  # the checks from here on compare keys, so each must be right

    algorithm: RecipeSettings = built["algorithm"]
    roles = ["train"]
    if algorithm.samples:
        roles.append("rollout")
    named = {role: block for role, block in teachers.items() if has_hardware(document, role)}
    if algorithm.teachers.keys() - named.keys():
        roles.append("teacher")
    if "teacher" in blocks and "teacher" not in roles:
        raise document.error(("teacher",), "the teacher block names no model. Add `model` to it, or remove it.")
    for role, block in teachers.items():
        if block and role not in named:
            key = next(iter(block.values())).key
            problem = f"`{'.'.join(key)}` is for a teacher with GPUs of its own"
            raise document.error(key, f"{problem}. Give it `gpus`, or move the key to the `teacher` block.")
    if judge and not algorithm.rewarded:
        raise document.error(("judge",), f"recipe {recipe} has no rewards to ask a judge. Remove the block.")
    placed = {role: blocks.get(role, {}) for role in roles} | named | ({"judge": judge} if judge else {})
    hardware = {role: build(document, Hardware, top | block) for role, block in placed.items()}
    pools = place(document, hardware, {role: _slurm(document, top, block) for role, block in placed.items()})
    if inference and algorithm.rewarded and not built["method"].custom_recipe:  # its validation only samples
        pools = without_trainer(pools)
    config = Config(
        name=document.name,
        notices=tuple(notices),
        pools=pools,
        inference=inference,
        teacher=build(document, sections.TeacherSettings, top | teacher) if "teacher" in roles else None,
        named_teachers={role: build(document, sections.TeacherSettings, top | block) for role, block in named.items()},
        judge=build(document, JudgeSettings, judge) if judge else None,
        **built,
    )
    return check_together(document, config, {name: entry.key for name, entry in entries.items()})


def sections_of(recipe: type[RecipeSettings]) -> dict[str, type[Settings]]:
    """The groups of keys that a recipe takes, by their field in Config."""
    taken = SHARED | {"algorithm": recipe}
    if recipe.online:
        taken |= {"sampling": SamplingSettings, "validation": ValidationSettings, "vllm": VllmSettings}
    if recipe.rewarded:
        taken["rewards"] = RewardSettings
    return taken


def _keys_of(recipe: str) -> set[str]:
    return {key for kind in sections_of(RECIPES[recipe]).values() for key in kind.model_fields}


def _check_names(
    document: Document, top: Entries, blocks: dict[str, Entries], recipe: str, faults: Faults
) -> list[str]:
    """Refuse blocks and keys that the recipe does not take. Return the keys that are accepted without effect."""
    known = _keys_of(recipe) | set(HARDWARE)
    for role in blocks:
        if role != "train" and not RECIPES[recipe].online:
            faults.add(
                document.error((role,), f"recipe {recipe} has no {role} role. Set `recipe`, or remove the block.")
            )
    ignored = set(_foreign(document, top, known, recipe, faults))
    for role, block in blocks.items():
        only_here = sections.TeacherSettings.model_fields if role == "teacher" else ()
        ignored.update(_foreign(document, block, {*known, *only_here}, recipe, faults))
    for role, own in _ROLE_KEYS.items():
        for name in blocks.get(role, {}):
            if name in known and name not in (*HARDWARE, *own):
                problem = f"`{name}` is not the {role} role's to set"
                faults.add(document.error((role, name), f"{problem}. Move it to the top level."))
    return sorted(ignored)


def _set_custom_recipe_aside(document: Document, top: Entries, train: Entries) -> None:
    """With `recipe: file.py:name`, the rest of the config is read as one of the recipe that it is `based_on`."""
    entries = top | train
    for block in (top, train):
        block.pop("based_on", None)
    if "recipe" not in entries or ":" not in str(entries["recipe"].value):
        if "based_on" in entries:
            problem = "`based_on` is for a recipe of your own"
            raise document.error(entries["based_on"].key, f"{problem}. Set `recipe: file.py:name`, or remove it.")
        return
    rewarded = entries.keys() & {"reward_funcs", "reward_model", "environment", "agent"}
    train.pop("recipe", None)
    top["custom_recipe"] = entries["recipe"]
    top["recipe"] = entries.get("based_on", Entry((), "grpo" if rewarded else "sft"))


def _recipe(document: Document, entries: Entries) -> str:
    key, written = entries.get("recipe", Entry((), "sft"))
    recipe = str(written).lower()
    if recipe not in RECIPES:
        fix = suggest(recipe, RECIPES) or "Choose another, or name your own as file.py:name."
        raise document.error(key, f"`{key[-1]}: {written}` is not one of {', '.join(RECIPES)}. {fix}")
    return recipe


def _defaults(document: Document, entries: Entries) -> Entries:
    """Defaults that depend on other keys."""
    defaults: dict[str, Any] = {"output_dir": f"runs/{Path(document.name).stem}"}
    if "tuner_type" in entries and entries["tuner_type"].value == "lora":
        defaults["lr"] = 1e-4
    return {name: Entry((), value) for name, value in defaults.items()}


def _foreign(document: Document, entries: Entries, known: set[str], recipe: str, faults: Faults) -> Iterator[str]:
    """Yield the keys that are accepted without effect, and refuse all other unknown ones."""
    for name, (key, value) in entries.items():
        if name in known:
            continue
        shown = HIDDEN if name.lower() == "env" or holds_secret(f"{name}=1") else show(value)
        users = [other for other in RECIPES if name in _keys_of(other)]
        if name in swift.WITHOUT_EFFECT:
            yield name
        elif name in swift.UNSUPPORTED:
            accepted, fix = swift.UNSUPPORTED[name]
            if value not in accepted:
                faults.add(document.error(key, f"`{'.'.join(key)}: {shown}` is not supported. {fix}."))
        elif users:
            problem = f"`{key[-1]}` is a key of {', '.join(users)}, but the recipe is {recipe}."
            choice = "based_on" if ":" in str(document.get("recipe")) else "recipe"
            faults.add(document.error(key, f"{problem} Set `{choice}`, or remove the key."))
        elif name in SlurmSettings.model_fields:
            faults.add(document.error(key, f"`{name}` belongs in a slurm block: write `slurm: {{{name}: {shown}}}`."))
        elif isinstance(value, dict) and value.keys() & set(HARDWARE):
            fix = f"The roles are {', '.join(ROLES)}. {suggest(name, ROLES)}"
            faults.add(document.error(key, f"unknown role `{'.'.join(key)}`. {fix}".strip()))
        else:
            fix = suggest(name, {*known, *ROLES, "teachers", "colocate_groups"}) or "docs/keys.md lists the keys."
            faults.add(document.error(key, f"unknown key `{'.'.join(key)}` (value {shown}). {fix}"))


def _slurm(document: Document, *layers: Entries) -> SlurmSettings:
    entries: Entries = {}
    for layer in layers:
        if "slurm" in layer:
            entries |= read_entries(document, *layer["slurm"])
    return build_slurm(document, entries)
