"""Starting a run afresh in a folder that holds an earlier one."""

import os
import tempfile
import time
from pathlib import Path

from launchers.submit.run_lock import check_free
from suite.checkpoint.run_folder import written_by_runs
from suite.common.errors import ConfigError
from suite.config.config import Config


def clear_folder(config: Config) -> Path | None:
    """Move what runs have written into a folder within, and return that. The user's own files stay."""
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return None  # Slurm runs a requeued script again from its top, and that run must resume
    folder = config.run.output_dir
    if not (old := written_by_runs(folder)):
        return None
    check_free(config)
    for source in (*config.model_sources.values(), *config.data.dataset):
        if any(Path(source).resolve().is_relative_to(path.resolve()) for path in old):
            problem = f"the run reads {source}, which --restart would move aside"
            raise ConfigError(f"{config.name}: {problem}. Choose another `output_dir`.")
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("before-%Y%m%d-%H%M%S-"), dir=folder))
    aside.chmod(folder.stat().st_mode)
    for path in written_by_runs(folder):
        path.rename(aside / path.name)
    return aside
