import functools
import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

gc.set_threshold(50_000)
signal.signal(signal.SIGINT, signal.default_int_handler)  # as a background job, it and its children would ignore Ctrl-C
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    WANDB_MODE="offline",
    HETSUITE_SITE="none",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",  # tools/gpu_check is for GPUs
)
for _name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
    del os.environ[_name]  # the tests must never reach a real cluster


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slurm"))  # the longest must not start last


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (Path(folder) / "slurm.conf").touch()  # Slurm's commands fail at once on an empty one
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("HETSUITE_CACHE", folder)
        patch.setenv("HETSUITE_TEST_FILES", str(tmp_path_factory.getbasetemp()))  # for a test cluster's user
        yield


@pytest.fixture(scope="module")
def cluster(request):
    """A Slurm cluster for this module, with the lines of the module's SLURM_CONF, if it has that."""
    from tests.support.cluster import private_cluster

    with private_cluster(*getattr(request.module, "SLURM_CONF", ())) as folder:
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a family, and changes to its config, to the folder of a saved model."""
    from tests.support import hosted, tiny

    @functools.cache
    def make(family="llama", **overrides):
        save = tiny.save_model if family in tiny.FAMILIES else hosted.save_model
        return save(tmp_path_factory.mktemp(family), family, **overrides)

    return make


@pytest.fixture(params=["plain", "strict"])
def strict(request):
    """Run the test twice: as users on a CPU would, and under the strict host/device check."""
    return request.param == "strict"
