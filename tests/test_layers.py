"""The import contracts of pyproject.toml, which `tools/test` runs, cover every package and catch what they should."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("hetsuite", "launchers", "suite")
UPWARD = "from suite.controller import loop"


def test_every_package_has_a_row_and_no_import_is_excused():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    listed = {name for row in contract["layers"] for name in row.split(" | ")}
    found = {".".join(path.parts[-3:-1]) for name in PACKAGES for path in (ROOT / name).glob("*/__init__.py")}
    assert listed == found | {"hetsuite"}
    assert contract.keys() == {"name", "type", "layers"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "planted",
    [UPWARD, f"def later():\n    {UPWARD}", f"from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    {UPWARD}"],
    ids=["plain", "lazy", "type-only"],
)
def test_an_upward_import_breaks_the_contract(tmp_path, planted):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "suite" / "batch" / "planted.py").write_text(planted)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "suite.batch.planted -> suite.controller.loop" in done.stdout, done.stdout


@pytest.mark.slow
def test_a_worker_imports_transformers_layers_only_for_a_hosted_model():
    """They take seconds, on every rank."""
    program = (
        "import sys, suite.engine.roles, suite.worker.rollout_role; assert 'suite.hosted.build' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=300)
