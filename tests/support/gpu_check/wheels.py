"""Filling .wheels/ with the packages that an offline x86-64 machine with Python 3.12, torch and transformers lacks."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
LIMIT_BYTES = 40_000_000
WITH_TRANSFORMERS = {"torch", "transformers", "huggingface-hub", "jinja2", "numpy", "pyyaml", "rich", "safetensors"}
WITH_TRANSFORMERS |= {"typer", "fsspec"}
TOO_LARGE = {"matplotlib", "pyarrow"}  # the machine must have these too
UNUSED = {"datasets", "wandb", "tensorboardx", "math-verify"}  # by the checks
TARGET = ["--python-version=3.12", "--only-binary=:all:"]
TARGET += [f"--platform=manylinux{version}_x86_64" for version in ("2014", "_2_17", "_2_24", "_2_27", "_2_28")]


def requirements():
    """The project's dependencies that must travel, by name."""
    from packaging.requirements import Requirement

    wanted = {}
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(line)
        name = requirement.name.lower()
        applies = requirement.marker is None or requirement.marker.evaluate({"python_version": "3.12"})
        if applies and name not in WITH_TRANSFORMERS | TOO_LARGE | UNUSED:
            wanted[name] = f"{name}{requirement.specifier}"
    return wanted


def prepare():
    folder = ROOT / ".wheels"
    shutil.rmtree(folder, ignore_errors=True)
    wanted = requirements()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder, *TARGET]
    install += ["--constraint", ROOT / "constraints.txt"]
    megatron = wanted.pop("megatron-core")  # it needs only torch; pip would hold its Python version against this one
    for packages in (["--no-deps", "--ignore-requires-python", megatron], wanted.values()):
        if subprocess.run([*install, *packages], check=False).returncode:
            raise SystemExit("pip failed. Run --prepare on a machine that reaches a package index.")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} holds {size / 1e6:.1f} MB. Copy it with the checkout.")
    print(f"The machine needs Python 3.12, torch, transformers, {' and '.join(sorted(TOO_LARGE))}.")
    if size > LIMIT_BYTES:
        raise SystemExit(f"That is more than {LIMIT_BYTES / 1e6:.0f} MB.")
