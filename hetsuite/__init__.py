"""The public Python API: the commands as functions, and what a recipe is written with.

The packages `launchers` and `suite` are internal.

`overrides` are the command line's, such as "lr=1e-5" or "train.gpus=8". `site` is its `--site`.
"""

import contextlib
import importlib.util
import os
import pkgutil
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _check_not_hidden(package: str) -> None:
    spec = importlib.util.find_spec(package)
    if spec and spec.origin and Path(spec.origin).resolve().parent != Path(__file__).resolve().parents[1] / package:
        raise ImportError(
            f"{spec.origin} hides hetsuite's own package `{package}`. Rename yours, or take its folder off the module "
            "path: out of PYTHONPATH, or with `python -P` for the working folder."
        )


_check_not_hidden("suite")
_check_not_hidden("launchers")

from suite.common.errors import ConfigError, RunError  # noqa: E402

if TYPE_CHECKING:
    from suite.batch.groups import Branch, Group
    from suite.client.batches import Batch, Samples
    from suite.client.run import Run
    from suite.common.metrics import Mean, Metrics
    from suite.losses.likelihood import CrossEntropy
    from suite.losses.policy import ClippedPolicyLoss, PolicyTargets

__all__ = [
    "Batch",
    "Branch",
    "ClippedPolicyLoss",
    "ConfigError",
    "CrossEntropy",
    "Group",
    "Mean",
    "Metrics",
    "PolicyTargets",
    "Run",
    "RunError",
    "Samples",
    "export",
    "plan",
    "run",
    "status",
    "submit",
]

# These import torch or NumPy, so each waits for its first use.
_FOR_RECIPES = {
    "Batch": "suite.client.batches",
    "Branch": "suite.batch.groups",
    "ClippedPolicyLoss": "suite.losses.policy",
    "CrossEntropy": "suite.losses.likelihood",
    "Group": "suite.batch.groups",
    "Mean": "suite.common.metrics",
    "Metrics": "suite.common.metrics",
    "PolicyTargets": "suite.losses.policy",
    "Run": "suite.client.run",
    "Samples": "suite.client.batches",
}

if not TYPE_CHECKING:  # or a type checker would take any name

    def __getattr__(name: str) -> Any:
        if name not in _FOR_RECIPES:
            raise AttributeError(f"module 'hetsuite' has no attribute {name!r}")
        return pkgutil.resolve_name(f"{_FOR_RECIPES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__


@contextlib.contextmanager
def _environment_restored() -> Iterator[None]:
    """A config's `slurm.env` holds for its call, and not for the caller afterwards."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@_environment_restored()
def plan(config: str | PathLike[str], *overrides: str, site: str | None = None) -> dict[str, Any]:
    """Check a config file, and return what `hetsuite plan --json` prints."""
    from launchers.submit.plan import make_plan
    from suite.controller.preflight import load_checked

    return make_plan(*load_checked(Path(config), overrides, site))


@_environment_restored()
def run(config: str | PathLike[str], *overrides: str, site: str | None = None) -> Path:
    """Train or resume in the foreground, and return the last checkpoint."""
    from launchers.submit.run import run
    from suite.controller.preflight import load_checked

    return run(load_checked(Path(config), overrides, site)[0])


@_environment_restored()
def submit(
    config: str | PathLike[str], *overrides: str, site: str | None = None, after: str | PathLike[str] | None = None
) -> str:
    """Queue the run with Slurm, and return the job's id. It starts when the run `after` has completed."""
    from launchers.cli.runs import find_runs
    from launchers.submit.executor import submit
    from suite.controller.preflight import load_checked

    return submit(load_checked(Path(config), overrides, site)[0], find_runs([Path(after)] if after else []))


def status(run: str | PathLike[str]) -> dict[str, Any]:
    """Return what `hetsuite status --json` prints."""
    from launchers.cli.status import status_of

    return status_of(Path(run))


def export(
    run: str | PathLike[str], *, checkpoint: str | int = "last", output: str | PathLike[str] | None = None
) -> Path:
    """Write a run's checkpoint ("last", "best" or a step) as a plain model, and return its folder."""
    from launchers.cli.export import export

    return export(Path(run), str(checkpoint), Path(output) if output else None)
