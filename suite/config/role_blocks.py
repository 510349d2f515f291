"""The blocks that name further models: the judge's, and each of several teachers'."""

import re

from suite.config.document import Document
from suite.config.entries import Entries, Entry, read_entries, suggest
from suite.config.faults import Faults
from suite.config.judge import JudgeSettings
from suite.config.sections import TeacherSettings

HARDWARE = ("gpus", "nnodes", "slurm")


def take_judge(document: Document, top: Entries, faults: Faults) -> Entries:
    """Take its block out of `top`. It is empty if there is none."""
    if "judge" not in top:
        return {}
    return _checked(document, top.pop("judge"), [*HARDWARE, *JudgeSettings.model_fields], faults)


def take_teachers(document: Document, top: Entries, faults: Faults) -> dict[str, Entries]:
    """Leave only their models in `top`. Return their blocks, by each teacher's part in the run."""
    if "teachers" not in top:
        return {}
    key, blocks = top.pop("teachers")
    if not (isinstance(blocks, dict) and blocks):
        raise document.error(key, "`teachers` takes a block for each name, such as {math: {model: org/name}}.")
    found = {}
    for name, block in blocks.items():
        if not re.fullmatch(r"[\w-]+", str(name), re.ASCII):
            raise document.error((*key, str(name)), f"the teacher {name!r} needs a name of letters, digits, - and _.")
        entry = Entry((*key, str(name)), {"model": block} if isinstance(block, str) else block)
        found[str(name)] = _checked(document, entry, [*HARDWARE, "model", *TeacherSettings.model_fields], faults)
    top["teacher_models"] = Entry(key, {name: block.pop("model").value for name, block in found.items()})
    return {f"teacher.{name}": block for name, block in found.items()}


def _checked(document: Document, block: Entry, known: list[str], faults: Faults) -> Entries:
    entries = read_entries(document, *block)
    for name, (key, _) in entries.items():
        if name not in known:
            fix = suggest(name, known) or "docs/keys.md lists the block's keys."
            faults.add(document.error(key, f"unknown key `{'.'.join(key)}`. {fix}"))
    if "model" not in entries:
        raise document.error(block.key, f"`{'.'.join(block.key)}` names no model. Add `model` to it, or remove it.")
    return entries
