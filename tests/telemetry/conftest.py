import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc") and not os.environ.get("HETSUITE_REQUIRE_SLURM"):
        pytest.skip("needs a C compiler")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml_stand_in.c")
    for name in ("NEW_DRIVER", "OLD_DRIVER"):
        subprocess.run(["cc", "-shared", "-fPIC", f"-D{name}", "-o", folder / name, source], check=True)
    return folder


@pytest.fixture
def driver(libraries, tmp_path, monkeypatch, request):
    """A fresh copy, which the bindings and torch get when they load the driver's library."""
    path, load = shutil.copy(libraries / getattr(request, "param", "NEW_DRIVER"), tmp_path), ctypes.CDLL
    for module in (pynvml, ctypes):
        monkeypatch.setattr(
            module, "CDLL", lambda name, **more: load(path if "nvidia-ml" in str(name) else name, **more)
        )
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return load(path)
