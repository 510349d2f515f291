import json
import subprocess
import sys

import psutil
import pytest
import torch

from tests.support.commands import until
from tests.support.gpu_check import __main__ as command_line
from tests.support.gpu_check import catalogue, child, correctness, wheels
from tests.support.gpu_check.machine import LeftOut, Machine
from tests.support.harness import ROOT

STAND_IN = """
import os, pathlib, subprocess, time
from tests.support.gpu_check.__main__ import PARTS

def survey(simulated):
    checks = {"parity": ["hangs", "dies", "passes"], "memory": ["passes", "passes too"], "vllm": ["passes"]}
    return {"devices": "none"}, dict.fromkeys(PARTS, []) | checks

def run(simulated, part, name, folder):
    if name == "hangs":
        worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (folder / "logs").mkdir()
        (folder / "logs" / "train-0.log").write_text(str(worker.pid))
        time.sleep(600)
    if name == "dies":
        os._exit(1)
    return {"verdict": "ok", "figures": {"error": 0.5}}
"""


@pytest.fixture
def gpu_check(tmp_path, monkeypatch):
    """The command, on checks that need no torch. It returns the exit status and the JSON."""
    (tmp_path / "stand_in_checks.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(child, "CATALOGUE", "stand_in_checks")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--output", str(tmp_path / "out.json"), *arguments])
        with pytest.raises(SystemExit) as ended:
            command_line.main()
        return ended.value.code, json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.slow
def test_it_goes_on_after_a_hang_and_a_crash(gpu_check):
    status, found = gpu_check("--timeout", "5")
    parity = found["parts"]["parity"]
    assert [result["verdict"] for result in parity.values()] == ["hung", "failed", "ok"]
    assert (status, found["not run"], found["simulated"]) == ("2 checks failed", {}, False)
    assert found["parts"]["vllm"]["passes"]["figures"] == {"error": 0.5}
    worker = int(parity["hangs"]["logs"]["logs/train-0.log"])
    until(lambda: not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE)


def test_a_part_ends_on_time_and_the_next_command_goes_on_from_there(gpu_check, monkeypatch):
    monkeypatch.setattr(command_line, "PART_SECONDS", 0)
    gpu_check("--only", "vllm")
    _, first = gpu_check("--only", "memory")
    assert first["not run"] == {"parity": ["hangs", "dies", "passes"], "memory": ["passes too"]}
    status, second = gpu_check("--only", "memory", "--next")
    assert (status, list(second["not run"])) == (0, ["parity"])
    assert second["parts"]["memory"]["passes"] == first["parts"]["memory"]["passes"]


def test_a_simulations_figures_never_join_a_real_runs(gpu_check):
    gpu_check("--only", "vllm", "--simulate")
    assert list(gpu_check("--only", "memory")[1]["parts"]) == ["memory"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        "memory throughput",
        pytest.param("bfloat16 telemetry vllm", marks=pytest.mark.thorough),
        pytest.param("apart layouts", marks=pytest.mark.thorough),
        pytest.param("parity layouts-bfloat16", marks=pytest.mark.thorough),
    ],
)
def test_the_simulation_passes_and_says_what_it_is(tmp_path, parts):
    command = [sys.executable, ROOT / "tools" / "gpu_check", "--simulate", "--only", *parts.split()]
    done = subprocess.run([*command, "--output", "out.json"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    found = json.loads((tmp_path / "out.json").read_text())
    assert done.stdout.startswith("SIMULATION") and found["simulated"] and found["note"].startswith("SIMULATION")
    assert {part: list(results) for part, results in found["parts"].items()} == {
        part: list(catalogue.CHECKS[part]) for part in parts.split()
    }


@pytest.mark.slow
def test_a_pipeline_updates_rightly_in_bfloat16_on_one_device(tmp_path):
    result = catalogue.run(True, "layouts-bfloat16", "pp2", tmp_path)
    assert result["verdict"] == "ok", result["reason"]
    assert result["figures"]["ranks"] == "on one device, over gloo" and result["figures"]["relative update"] > 0


def test_an_update_that_is_lost_or_halved_is_out_of_bounds():
    before, wanted = {"weight": torch.zeros(4)}, {"weight": torch.ones(4)}
    errors = [correctness.update_error(before, {"weight": torch.full((4,), size)}, wanted) for size in (1, 0.5, 0)]
    assert errors == [0, 0.5, 1] and correctness.BFLOAT16_BOUNDS["relative update"] < 0.5


def test_ranks_share_a_card_only_where_there_are_too_few(tmp_path):
    settings = dict(train={"gpus": 2}, rollout={"gpus": 1})
    assert [Machine(gpus, False).shares_a_card(settings) for gpus in (0, 1, 2, 3)] == [False, True, True, False]
    with pytest.raises(LeftOut, match="two GPUs"):
        Machine(1, False).train(tmp_path, None, transport="auto", **settings)


def test_the_parts_are_the_catalogues_and_the_wheels_are_for_python_312():
    assert list(command_line.PARTS) == list(catalogue.CHECKS)
    wanted = wheels.requirements()
    assert ">=0.19" in wanted["megatron-core"] and "pydantic" in wanted and "torch" not in wanted
