"""What users stored with a release opens whole, and what they wrote for it still works."""

import os
import pickle
import shutil

import pytest
import torch

import hetsuite
from launchers.submit import executor
from launchers.submit.freeze import thaw
from suite.controller.preflight import load_checked
from suite.telemetry.report import write_report
from tests.support import harness, parity, real_size, releases
from tests.support.harness import read_lines, unmeasured

KINDS = ["full", "lora", "ppo"]


@pytest.fixture(params=releases.COMMITS)
def kept(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return releases.unpack(request.param, tmp_path)


def numbers(log):
    return [
        {key: value for key, value in row.items() if "checkpoint" not in key} for row in unmeasured(read_lines(log))
    ]


def test_the_first_release_is_kept():
    assert "d8bdb8e" in releases.COMMITS


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_to_where_the_release_itself_got(kept, kind):
    process = harness.launch(kept / f"{kind}.yaml", "train_iters=4")
    process.join()
    output = (kept / "output.log").read_text()
    assert process.exitcode == 0 and f"Resuming from {kept / kind / 'checkpoint-2'}." in output, output

    expected = kept / f"{kind}-after-4-steps"
    rows = [row for row in numbers(kept / kind / "logging.jsonl") if row["step"] > 2]
    for row, old in zip(rows, [row for row in numbers(expected / "logging.jsonl") if row["step"] > 2], strict=True):
        old.pop("best_metric", None)  # the resumed run also has the second step to choose from
        assert {key: row[key] for key in old} == pytest.approx(old, abs=1e-4)
    weights = parity.read_weights(hetsuite.export(kept / kind, output=kept / "exported"))
    torch.testing.assert_close(weights, parity.read_weights(expected), atol=parity.FLOAT32["weight"], rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_folder_reports_and_exports_as_it_lies(kept, kind):
    run = kept / kind
    assert hetsuite.status(run).items() >= {"state": "completed", "step": 2}.items()
    write_report(run)
    assert "slowest phase" in (run / "report.html").read_text() and list((run / "images").glob("*.png"))

    stored = run / ("checkpoint-2-merged" if kind == "lora" else "checkpoint-2")
    exported, tokens = hetsuite.export(run, output=kept / "exported"), torch.arange(3, 20)[None]
    torch.testing.assert_close(parity.load(exported)(tokens).logits, parity.load(stored)(tokens).logits)


def test_a_queued_job_starts_after_an_upgrade(kept, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # thawing sets variables
    job = pickle.loads((kept / "queued.pkl").read_bytes())
    assert job.function is executor._batch_step
    queued, today = thaw(job.args[0].replace(releases.HOME, str(kept))), load_checked(kept / "ppo.yaml", ())[0]
    assert (queued.algorithm, queued.data, queued.optimizer) == (today.algorithm, today.data, today.optimizer)


@pytest.mark.slow
def test_the_example_configs_still_plan(kept, monkeypatch):
    monkeypatch.chdir(kept / "configs")
    real_size.write_models(kept / "configs")
    shutil.copytree("Qwen/Qwen3-8B", "Qwen/Qwen3-1.7B")  # any shape of the family will do
    configs = sorted((kept / "configs").glob("*.yaml"))
    assert len(configs) >= 16
    for config in configs:
        assert hetsuite.plan(config)["batch_script"].startswith("#!"), config.name
