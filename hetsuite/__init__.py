"""The public Python API: the commands as functions, and what a recipe is written with.

The packages `launchers` and `suite` are internal.

`overrides` are the command line's, such as "lr=1e-5" or "train.gpus=8". `site` is its `--site`.
"""

import pkgutil
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.common.errors import ConfigError, RunError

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


def plan(config: str | PathLike[str], *overrides: str, site: str | None = None) -> dict[str, Any]:
    """Check a config file, and return what `hetsuite plan --json` prints."""
    from launchers.submit.plan import make_plan
    from suite.controller.preflight import load_checked

    return make_plan(*load_checked(Path(config), overrides, site))


def run(config: str | PathLike[str], *overrides: str, site: str | None = None) -> Path:
    """Train or resume in the foreground, and return the last checkpoint."""
    from launchers.submit.run import run
    from suite.controller.preflight import load_checked

    return run(load_checked(Path(config), overrides, site)[0])


def submit(config: str | PathLike[str], *overrides: str, site: str | None = None) -> str:
    """Queue the run with Slurm, and return the job's id."""
    from launchers.submit.executor import submit
    from suite.controller.preflight import load_checked

    return submit(load_checked(Path(config), overrides, site)[0])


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
