"""Models given as RUN:best or RUN:last. They are chosen when a job starts; until then another stands in for checks."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from suite.checkpoint.checkpoints import Checkpoint, Checkpoints
from suite.checkpoint.run_folder import ACTIVE, read_arguments, read_status
from suite.common.errors import ConfigError
from suite.common.json_log import write_json
from suite.config.config import Config
from suite.config.online import RECIPES
from suite.config.settings import absolute

# The keys that name a model, each with the head that it needs, if it matters.
_KEYS = {"model": None, "critic_model": None, "ref_model": "lm", "teacher_model": "lm", "reward_model": "score"}
_JUDGE, _TEACHER = "judge.model", "teachers.{}.model"  # those within blocks
_INPUTS = "inputs"  # in the run folder: the choices, and models that were merged for this run
_CHOSEN = "models.json"


class Reference(NamedTuple):
    run: Path
    which: str

    @classmethod
    def parse(cls, source: str) -> "Reference | None":
        match = re.fullmatch(r"(.+):(best|last)", source, re.DOTALL)
        return cls(absolute(Path(match[1])).resolve(), match[2]) if match and not Path(source).exists() else None

    def __str__(self) -> str:
        return f"{self.run}:{self.which}"


def choose(run: Path, which: str) -> Checkpoint:
    """`which` is last, best or a step."""
    checkpoints = Checkpoints(run)
    choices = {str(checkpoint.progress.step): checkpoint for checkpoint in checkpoints.all()}
    if not choices:
        raise ConfigError(f"{run} holds no checkpoint. Give a run's `output_dir`, or a checkpoint in it.")
    choices |= {name: found for name, found in (("last", checkpoints.latest()), ("best", checkpoints.best())) if found}
    if which in choices:
        return choices[which]
    reason = ""
    if which == "best" and all(checkpoint.progress.temporary for checkpoint in choices.values()):
        reason = ", as it has saved only by the clock or for a stop, and such saves are not validated"
    elif which == "best":
        reason = ", as it has no validation rows, or none gave a score"
    raise ConfigError(f"{run} has no checkpoint {which!r}{reason}. Choose from {', '.join(choices)}.")


def with_stand_ins(config: Config) -> Config:
    """The earlier run's base model stands in while that run is under way, or if its adapters are not merged."""
    chosen = _chosen_before(config)
    references: dict[str, str] = {}
    models: dict[str, str] = {}
    for key, source in _sources(config).items():
        if reference := Reference.parse(source):
            references[key] = str(reference)
            try:
                models[key] = chosen.get(str(reference)) or _stand_in(reference, head=_KEYS.get(key, "lm"))
            except ConfigError as error:
                raise ConfigError(f"{config.name}: `{key}: {source}`: {error}") from None
    return _with_models(config, models, references)


def references(config: Config) -> dict[str, Reference]:
    """By key, those that this run has still to choose."""
    chosen = _chosen_before(config)
    found = {key: Reference.parse(text) for key, text in config.stand_ins.items() if text not in chosen}
    return {key: reference for key, reference in found.items() if reference}


def resolved(config: Config) -> Config:
    """With the checkpoints themselves. A run that resumes keeps those that it began with."""
    if not config.stand_ins:
        return config
    chosen, inputs = _chosen_before(config), config.run.output_dir / _INPUTS
    inputs.mkdir(exist_ok=True)
    for key, reference in references(config).items():
        if str(reference) in chosen:  # for another key
            continue
        try:
            checkpoint = choose(*reference)
        except ConfigError as error:
            raise ConfigError(f"{config.name}: `{key}: {reference}`: {error}") from None
        if not (folder := _as_plain_model(checkpoint)):
            folder = inputs / f"{key}-{checkpoint.merged.name}"
            shutil.rmtree(folder, ignore_errors=True)
            checkpoint.export(folder)
        chosen[str(reference)] = str(folder)
    write_json(inputs / _CHOSEN, chosen)
    return _with_models(config, {key: chosen[text] for key, text in config.stand_ins.items()}, stand_ins={})


def with_future_template(config: Config) -> Config:
    """For checking the rows: a checkpoint has the chat template of its run, which the base model may lack."""
    reference = references(config).get("model")
    if not reference or config.data.chat_template or Path(config.model.model).parent == reference.run:
        return config
    template = read_arguments(reference.run).get("chat_template")
    return config.model_copy(update={"data": config.data.model_copy(update={"chat_template": template})})


def _stand_in(reference: Reference, head: str | None) -> str:
    run, which = reference
    if "model" not in (arguments := read_arguments(run)):
        raise ConfigError(f"{run} is not the folder of a run that has begun or is queued. Submit that run first.")
    recipe = RECIPES.get(arguments["recipe"])  # a user's own trains a language model
    if head and head != (recipe.head if recipe else "lm"):
        wanted = "a reward model, as `recipe: rm` does" if head == "score" else "a language model"
        raise ConfigError(f"that run's recipe is {arguments['recipe']}. Name one that trains {wanted}.")
    if read_status(run).get("state") not in ACTIVE:
        return str(_as_plain_model(choose(run, which)) or arguments["model"])
    if which == "best" and not (
        arguments["eval_iters"] and (arguments["val_dataset"] or arguments["split_dataset_ratio"])
    ):
        raise ConfigError("that run does not validate, so none of its checkpoints will be the best. Write :last.")
    return arguments["model"]


def _as_plain_model(checkpoint: Checkpoint) -> Path | None:
    return next((path for path in (checkpoint.path, checkpoint.merged) if (path / "config.json").exists()), None)


def _chosen_before(config: Config) -> dict[str, str]:
    """Folders, by reference. Without a checkpoint the run starts over, and chooses anew."""
    path = config.run.output_dir / _INPUTS / _CHOSEN
    if not path.exists() or not Checkpoints(config.run.output_dir).latest():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise ConfigError(f"{path} is damaged. Delete it, and the models will be chosen anew.") from None


def _sources(config: Config) -> dict[str, str]:
    """The models that the config names, by their keys."""
    found = {key: value for section in config.sections.values() for key, value in section if key in _KEYS and value}
    found |= {_TEACHER.format(name): source for name, source in _named_teachers(config).items()}
    if config.judge:
        found[_JUDGE] = config.judge.model
    return found


def _named_teachers(config: Config) -> dict[str, str]:
    return dict(config.algorithm).get("teacher_models", {})


def _with_models(config: Config, models: Mapping[str, str], stand_ins: dict[str, str]) -> Config:
    teachers = {name: models.get(_TEACHER.format(name), own) for name, own in _named_teachers(config).items()}
    values = {**models, "teacher_models": teachers}
    sections = {
        name: section.model_copy(update={key: values[key] for key in values.keys() & type(section).model_fields})
        for name, section in config.sections.items()
    }
    if config.judge and _JUDGE in models:
        sections["judge"] = config.judge.model_copy(update={"model": models[_JUDGE]})
    return config.model_copy(update=sections | {"stand_ins": stand_ins})
