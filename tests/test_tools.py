import os
import subprocess
import sys
import zipfile

import pytest

import hetsuite
from tests.support.harness import ROOT


@pytest.mark.slow
def test_scaling_prints_a_row_for_each_size():
    output = subprocess.check_output([sys.executable, ROOT / "tools" / "scaling", "1", "3"], text=True)
    assert [line.split()[1] for line in output.splitlines()[2:]] == ["1", "3"]


def test_ruff_reads_every_python_script():
    scripts = {path for path in (ROOT / "tools").iterdir() if path.is_file() and "python" in path.read_text()[:25]}
    linted = subprocess.check_output([sys.executable, "-m", "ruff", "check", "--show-files", ROOT], text=True)
    assert scripts and {str(path) for path in scripts} <= set(linted.splitlines())


@pytest.mark.slow
def test_the_wheel_holds_the_examples(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "from launchers import cli; print(cli.__file__); cli.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", code, "init", "quickstart"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(str(tmp_path / "site")), done.stderr
    assert (tmp_path / "arithmetic" / "reward.py").read_bytes() == (
        ROOT / "configs" / "arithmetic" / "reward.py"
    ).read_bytes()


def test_the_docs_name_every_key_and_the_whole_api():
    from suite.config import load, online, placement, slurm

    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    kinds = {kind for recipe in online.RECIPES.values() for kind in load.sections_of(recipe).values()}
    kinds |= {placement.Hardware, slurm.SlurmSettings}
    assert not [key for kind in kinds for key in kind.model_fields if f"`{key}`" not in docs]
    assert not [name for name in hetsuite.__all__ if f"`hetsuite.{name}" not in docs]
