"""What ms-swift says in another way, put into this suite's keys. docs/ms-swift.md lists the cases."""

import contextlib
import json
from pathlib import Path

from suite.config.document import Document
from suite.config.entries import Entries, Entry, show
from suite.config.faults import Faults
from suite.config.layouts import SIZES
from suite.config.online import RECIPES
from suite.config.sections import BatchSettings
from suite.config.settings import absolute

_MAX_PROMPT_BYTES = 1 << 20


def translate(document: Document, top: Entries, blocks: dict[str, Entries], recipe: str, faults: Faults) -> list[str]:
    """Change the entries in place. Return notices."""
    kind = RECIPES[recipe]
    notices = _vllm_teacher(blocks.get("teacher", {})) + _router_dtype(top, blocks)
    size = (top | blocks.get("train", {})).get("global_batch_size", Entry((), BatchSettings().global_batch_size))
    for entries in (top, *blocks.values()):
        _json_blocks(entries)
        with faults.gathered():
            _system_file(document, entries)
        _respell(document, entries, kind.online, faults)
        with faults.gathered():
            _enable_thinking(document, entries)
        if not kind.takes_generation_batch:
            continue
        if "generation_batch_size" in entries:
            with faults.gathered():
                _generation_batch(document, entries, size.value)
        if "steps_per_generation" not in kind.model_fields:
            steps = entries.pop("steps_per_generation", None)
            if steps and steps.value != 1:
                unused = "`steps_per_generation` and `generation_batch_size` are unused"
                notices.append(f"{recipe} samples for each step, so {unused}.")
    return notices


def _vllm_teacher(teacher: Entries) -> list[str]:
    """ms-swift serves a teacher block with vLLM, which splits a model one way only. Here Megatron serves it."""
    given = {name: teacher.pop(name) for name in list(teacher) if name.startswith("vllm_") or name == "use_vllm"}
    if not given:
        return []
    size = given.pop("vllm_tensor_parallel_size", Entry((), 1))
    for name in SIZES:
        teacher.setdefault(name, size if name.startswith(("tensor", "expert")) else Entry((), 1))
    return [f"The teacher runs on Megatron, so its {', '.join(sorted(given))} have no effect."] if given else []


def _router_dtype(top: Entries, blocks: dict[str, Entries]) -> list[str]:
    """ms-swift has further values for it, and takes it in any role's block."""
    notices = []
    for role, entries in {"top": top, **blocks}.items():
        entry = entries.get("moe_router_dtype")
        if entry and (entry.value != "fp32" or role in ("rollout", "teacher")):
            del entries["moe_router_dtype"]
            written = f"`{'.'.join(entry.key)}: {show(entry.value)}`"
            notices.append(f"{written} has no effect here. Only `fp32` at the top level changes the routers.")
    return notices


def _json_blocks(entries: Entries) -> None:
    for name in entries.keys() & {"chat_template_kwargs", "columns", "vllm_engine_kwargs"}:
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # a block already, or refused later
            entries[name] = entries[name]._replace(value=json.loads(entries[name].value))


def _system_file(document: Document, entries: Entries) -> None:
    """A `system` that is the name of a .txt file stands for that file's text."""
    key, name = entries.get("system", Entry((), None))
    if not isinstance(name, str) or not name.endswith(".txt"):
        return
    try:
        with absolute(Path(name)).open("rb") as file:
            raw = file.read(_MAX_PROMPT_BYTES + 1)
        if len(raw) > _MAX_PROMPT_BYTES:
            raise ValueError("it is larger than 1 MiB")
        entries["system"] = Entry(key, raw.decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and len(name.split()) > 1:
            return  # a sentence that ends in a file's name
        problem = f"`system: {show(name)}` cannot be read as UTF-8 text: {getattr(error, 'strerror', error)}"
        raise document.error(key, f"{problem}. Paths start at {Path.cwd()}.") from None


def _respell(document: Document, entries: Entries, online: bool, faults: Faults) -> None:
    spellings: dict[str, tuple[str, dict[object, object]]] = {
        "bf16": ("torch_dtype", {True: "bfloat16", False: "float32"}),
        "train_dataloader_shuffle": ("dataset_shuffle", {True: True, False: False}),
    }
    if online:
        spellings["router_replay_mode"] = "moe_routing_replay", {"R3": True, "disabled": False}
    for theirs, (ours, values) in spellings.items():
        if theirs not in entries:
            continue
        with faults.gathered():
            key, value = entries.pop(theirs)
            if not isinstance(value, bool | str) or value not in values:
                raise document.error(
                    key, f"`{theirs}: {show(value)}` is not supported. Use {' or '.join(map(show, values))}."
                )
            _set(document, entries, ours, Entry(key, values[value]))


def _enable_thinking(document: Document, entries: Entries) -> None:
    if "enable_thinking" in entries:
        key, value = entries.pop("enable_thinking")
        if not isinstance(value, bool):
            raise document.error(key, f"`enable_thinking: {show(value)}` cannot be used: it should be true or false.")
        others = entries.setdefault("chat_template_kwargs", Entry(key, {}))
        if isinstance(others.value, dict):
            entries["chat_template_kwargs"] = others._replace(value={"enable_thinking": value} | others.value)


def _generation_batch(document: Document, entries: Entries, per_step: object) -> None:
    key, size = entries.pop("generation_batch_size")
    if type(per_step) is not int or per_step < 1:
        return  # refused later, by its own name
    if type(size) is not int or size < 1 or size % per_step:
        raise document.error(key, f"`{key[-1]}: {show(size)}` must be a multiple of `global_batch_size: {per_step}`.")
    _set(document, entries, "steps_per_generation", Entry(key, size // per_step))


def _set(document: Document, entries: Entries, name: str, entry: Entry) -> None:
    if entries.setdefault(name, entry).value != entry.value:
        raise document.error(entry.key, f"`{entry.key[-1]}` and `{name}` disagree. Keep one.")
