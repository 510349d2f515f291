"""HETSUITE_WRITE_GOLDEN=1 rewrites the batch scripts, and the estimates at the top of the examples."""

import os
import re
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import hetsuite as api
from launchers.cli import commands, examples
from tests.support import real_size
from tests.support.harness import ROOT


@pytest.fixture(
    params=[pytest.param(n, marks=[pytest.mark.slow] * (n in real_size.TRACED)) for n in real_size.EXAMPLES]
)
def name(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real_size.write_models(tmp_path)
    examples.copy_example(request.param, tmp_path)
    return request.param


def _expect(path, text):
    if os.environ.get("HETSUITE_WRITE_GOLDEN"):
        path.write_text(text)
    assert path.read_text() == text, __doc__


def test_the_batch_script(name, tmp_path):
    script = api.plan(f"{name}.yaml")["batch_script"]
    script = script.replace(str(tmp_path), "FOLDER").replace(sys.executable, "PYTHON")
    _expect(ROOT / "tests" / "launchers" / "golden" / f"{name}.sbatch", script)


def test_it_fits_and_states_its_estimate(name):
    plan, lines = api.plan(f"{name}.yaml"), ""
    assert all("lacks" in notice for notice in plan["notices"])  # vLLM need not be installed here
    for pool in plan["pools"]:
        memory = pool["memory"]
        assert memory["warning"] is None and memory["needed_gib"] <= memory["gpu_gib"]
        sizes = f"{memory['needed_gib']:.0f} GiB per GPU, {memory['host_gib']:.0f} GiB of host memory per node"
        lines += f"#   {' + '.join(pool['roles'])}: {sizes}\n"
    path = ROOT / "configs" / f"{name}.yaml"
    if f"transformers=={version('transformers')}" in (ROOT / "constraints.txt").read_text().split():
        # A hosted model's activations are traced from transformers' code, so the stated figures are that version's.
        _expect(path, re.sub(r"(#   .*\n)+", lines, path.read_text(), count=1))


def test_no_pool_idles_for_more_than_a_quarter_of_a_step(name):
    plan = api.plan(f"{name}.yaml")
    pools = plan["time_estimate"]["pools"]
    assert len(pools) == len(plan["pools"])
    assert max(pool["idle_share"] for pool in pools.values()) <= 0.25
    assert not plan["time_estimate"]["suggestion"]


@pytest.mark.parametrize("name", ["qwen3_8b_grpo"], indirect=True)
@pytest.mark.parametrize("page", ["memory.md", "timing.md"])
def test_the_manual_shows_what_plan_prints(name, page, tmp_path):
    sample = re.search(r"\$ hetsuite (plan .*?)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    printed = CliRunner().invoke(commands.app, sample[1].split()).output.replace(f"{tmp_path}/", "")
    assert sample[2].removeprefix("...\n") in printed
