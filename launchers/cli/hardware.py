"""The config that `hetsuite doctor` makes up when it is given none: pools for whatever hardware is at hand."""

import os
from typing import Any

from launchers.slurm import cluster
from suite.config.config import Config
from suite.config.document import Document
from suite.config.load import from_document
from suite.config.online import RECIPES
from suite.config.placement import ROLES
from suite.config.site import find_site, lay_under

_UNREAD = "none/none"  # for keys that a config must have


def config_for_hardware(site: str | None, use_vllm: bool = False) -> Config:
    """A pool per component of the job; in a plain job or on this machine, two pools that share its devices."""
    values: dict[str, Any] = {"model": _UNREAD, "dataset": _UNREAD, "output_dir": ".", "train_iters": 1}
    shapes = _components()
    if not all(gpus for _, gpus in shapes):
        values["device"] = "cpu" if "SLURM_JOB_ID" in os.environ else "auto"  # `auto` refuses GPUs that do not work
    if len(shapes) == 1:
        nodes, gpus = shapes[0]
        shapes = [(nodes, 1)] if gpus == 1 else [(nodes, gpus - gpus // 2), (nodes, gpus // 2)]
    for role, (nodes, gpus) in zip(ROLES, shapes, strict=False):
        values[role] = {"nnodes": nodes, "gpus": nodes * max(1, gpus)}
    values |= _any_recipe(samples=len(shapes) > 1 or use_vllm, teacher=len(shapes) > 2)
    if use_vllm:
        values["use_vllm"] = True
    document = Document("doctor", values)
    if profile := find_site(site):
        lay_under(document, profile)
    return from_document(document)


def _components() -> list[tuple[int, int]]:
    """The nodes of each, and the GPUs on a node."""
    if job_id := os.environ.get("SLURM_JOB_ID"):
        return [(len(nodes), min(node.gpus for node in nodes)) for nodes in cluster.job_components(job_id)]
    from suite.device.device import visible_gpus

    return [(1, visible_gpus())]


def _any_recipe(samples: bool, teacher: bool) -> dict[str, Any]:
    """The keys of the first recipe whose settings ask for these roles, and so for the links between them."""
    name = next(
        name for name, kind in RECIPES.items() if (kind.online, kind.needs_teacher_states) == (samples, teacher)
    )
    if teacher:
        return {"recipe": name, "teacher_model": _UNREAD}
    return {"recipe": name, "reward_funcs": ["format"]} if samples else {"recipe": name}
