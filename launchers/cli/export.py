"""Choosing a checkpoint to export, and where it goes."""

from pathlib import Path

from suite.checkpoint.checkpoints import Checkpoint
from suite.checkpoint.earlier_runs import choose
from suite.common.errors import ConfigError
from suite.weights.folder import RECORD


def export(run: Path, which: str = "last", output: Path | None = None) -> Path:
    """`run` is a run folder or one checkpoint; `which` is last, best or a step."""
    checkpoint = Checkpoint.open(run) if (run / RECORD).exists() else choose(run, which)
    if (run / RECORD).exists() and which not in ("last", str(checkpoint.progress.step)):
        raise ConfigError(f"{run} is one checkpoint, not {which!r}. Give the run's folder to choose among them.")
    folder = (output or checkpoint.path.absolute().with_name(f"export-{checkpoint.progress.step}")).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not an empty folder. Give another with --output.")
    if folder.resolve().is_relative_to(checkpoint.path.resolve()):
        raise ConfigError(f"{folder} is inside the checkpoint. Give another folder with --output.")
    checkpoint.export(folder)
    return folder
