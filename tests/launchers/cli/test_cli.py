import json
import subprocess
import sys

import pytest

import hetsuite as api
from launchers.cli import examples
from tests.support import real_size
from tests.support.commands import hetsuite
from tests.support.harness import ROOT, write_config


@pytest.mark.parametrize("name", [name for name in examples.examples() if name not in real_size.EXAMPLES])
def test_every_example_plans_after_init(tmp_path, monkeypatch, tiny_model, name):
    monkeypatch.chdir(tmp_path)
    examples.copy_example(name, tmp_path)
    model = tiny_model(num_attention_heads=8, num_key_value_heads=8)
    others = {"gkd": [f"teacher.model={model}"], "judge": [f"judge.model={model}"]}.get(name, [])
    assert api.plan(f"{name}.yaml", f"model={model}", *others)["batch"]["steps"] >= 1


def test_init_lists_examples_and_never_replaces_an_edit(tmp_path):
    assert "quickstart" in hetsuite("init").stdout
    assert hetsuite("init", "quickstart", cwd=tmp_path).returncode == 0
    assert hetsuite("init", "quickstart", cwd=tmp_path).returncode == 0
    (tmp_path / "arithmetic" / "reward.py").write_text("mine")
    again = hetsuite("init", "quickstart", cwd=tmp_path)
    assert again.returncode == 2 and "reward.py exists" in again.stderr
    assert (tmp_path / "arithmetic" / "reward.py").read_text() == "mine"


def test_the_shipped_rows_are_the_generated_ones(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools" / "make_examples", tmp_path], check=True)
    shipped = {path.name: path.read_text() for path in (ROOT / "configs" / "arithmetic").glob("*.jsonl")}
    assert shipped == {path.name: path.read_text() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("command", ["plan", "run", "submit", "data"])
def test_a_bad_config_exits_2_before_anything_starts(tmp_path, tiny_model, command):
    done = hetsuite(command, write_config(tmp_path, tiny_model(), train_iter=3))
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "config.yaml:" in done.stderr and "Did you mean `train_iters`?" in done.stderr
    assert not (tmp_path / "run").exists()


def test_plan_counts_rows_prompts_and_completions_without_torch(tmp_path, tiny_model):
    config = write_config(
        tmp_path, tiny_model(), recipe="grpo", train_iters=100, num_train_epochs=1.5, split_dataset_ratio=0.25
    )
    done = hetsuite("plan", config, "--json", before=[sys.executable, "-X", "importtime"])
    assert json.loads(done.stdout)["batch"] == {
        "rows": 12,
        "validation_rows": 4,
        "rows_per_step": 4,
        "prompts_per_step": 4,
        "completions_per_step": 16,
        "steps": 5,
        "total_rows": 18,
        "total_completions": 72,
        "epochs": 1.5,
    }
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "transformers"}


def test_the_batch_script(tmp_path, tiny_model):
    settings = dict(
        slurm={"account": "nlp", "time": "1-12"},
        train={"gpus": 16, "slurm": {"partition": "train", "gpu_type": "h100", "cpus_per_gpu": 8, "mem": "512GB"}},
        rollout={"gpus": 4, "nnodes": 2, "slurm": {"partition": "infer", "gpu_type": "none", "mem": 9000}},
    )
    script = api.plan(write_config(tmp_path, tiny_model(), recipe="grpo", **settings))["batch_script"]
    golden = (ROOT / "tests" / "launchers" / "batch_script.golden").read_text()
    assert script.replace(str(tmp_path), "FOLDER").replace(sys.executable, "PYTHON") == golden


@pytest.mark.parametrize("name", ["100%j", 'a"b', "a\n#SBATCH --qos=x"])
def test_a_folder_that_slurm_would_misread_gets_no_script(tmp_path, tiny_model, name):
    plan = api.plan(write_config(tmp_path, tiny_model(), output_dir=tmp_path / name))
    assert plan["batch_script"] is None and "`submit` would refuse" in plan["notices"][-1]


@pytest.mark.parametrize(
    ("gres", "kind", "count"),
    [
        ("gpu:4", None, 4),
        ("gpu:h100:4(S:0-1),gpu:a100:2(S:0,1)", None, 6),
        ("gpu:h100:4,gpu:a100:2", "a100", 2),
        ("gpu:2080:8(IDX:0-7)", "2080", 8),
        ("gpu:1g.10gb:7,shard:28", None, 7),
        ("(null)", None, 0),
        ("gres/gpu:2", None, 2),
    ],
)
def test_gpus_are_counted_in_slurms_notations(gres, kind, count):
    from launchers.slurm.cluster import count_gpus

    assert count_gpus(gres, kind) == count


@pytest.mark.slow
def test_run_data_and_export_from_the_command_line(tmp_path, tiny_model):
    config, run = write_config(tmp_path, tiny_model(), tuner_type="lora", merge_lora=False), tmp_path / "run"
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user shadowed a module')")
    assert "16" in hetsuite("data", config).stdout
    done = hetsuite("run", config, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Checkpoint: {run / 'checkpoint-2'}" in done.stdout and "\x1b" not in done.stdout
    assert (run / "images" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert {"controller.log", "train-0.log"} <= {path.name for path in (run / "logs").iterdir()}
    arguments = json.loads((run / "args.json").read_text())
    assert (arguments["lr"], arguments["format_version"]) == (0.01, 1) and "megatron-core" in arguments["versions"]

    assert hetsuite("export", run).stdout.strip() == str(run / "export-2")
    assert (run / "export-2" / "model.safetensors").exists()
    with pytest.raises(api.ConfigError, match="not an empty folder"):
        api.export(run)
    with pytest.raises(api.ConfigError, match="no validation rows"):
        api.export(run, checkpoint="best")
