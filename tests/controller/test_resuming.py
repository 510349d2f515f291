"""A run goes on only with what it began with, and says what has changed."""

import json
import shutil
import threading

import pytest
import torch

import hetsuite
from launchers.submit.restart import clear_folder
from suite.checkpoint import damage
from suite.common.errors import ConfigError, RunError
from suite.config.load import load_config
from suite.controller.run_log import RunLog
from tests.support import commands, parity, published, tiny
from tests.support.chaos import finish, outcome
from tests.support.harness import launch, read_lines, train, write_config

pytestmark = pytest.mark.slow
QUICK = dict(tensors=False, global_batch_size=4)
LORA = QUICK | dict(tuner_type="lora")
PPO = dict(recipe="ppo", tensors=False, global_batch_size=4, train_iters=3, save_steps=1, max_completion_length=4)
IDS = torch.arange(3, 20)[None]


def names(run):
    return sorted(path.name.split("-20")[0] for path in run.glob("*checkpoint*"))


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(256))


def test_a_model_counts_by_its_content(tmp_path, tiny_model):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    train(tmp_path, base, train_iters=1, merge_lora=False, **LORA)

    weights = published.read_files(base)
    weights["model.norm.weight"][3] += 0.01
    published.rewrite(base, weights)
    with pytest.raises(ConfigError, match=r"`model` \(.*base\) has other weights than the run began with"):
        train(tmp_path, base, **LORA)
    with pytest.raises(ConfigError, match="has other weights than the model that .*checkpoint-1 was trained on"):
        hetsuite.export(tmp_path / "run")

    moved = shutil.copytree(tiny_model(), tmp_path / "moved")
    published.rewrite(moved, published.read_files(moved))  # as one file
    assert len(train(tmp_path, moved, **LORA).steps) == 1
    assert names(tmp_path / "run") == ["checkpoint-1", "checkpoint-1-merged", "checkpoint-2", "checkpoint-2-merged"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, tiny_model):
    return train(tmp_path_factory.mktemp("whole"), tiny_model(), **PPO).config.run.output_dir


def largest(folder, pattern):
    return max(folder.glob(pattern), key=lambda path: path.stat().st_size)


DAMAGE = {
    "weights": lambda folder: zero_the_middle(folder / "model.safetensors"),
    "critic": lambda folder: shutil.rmtree(folder / "critic" / "optimizer"),
    "optimizer": lambda folder: zero_the_middle(largest(folder, "optimizer/*.distcp")),
    "cut": lambda folder: largest(folder, "optimizer/*.distcp").write_bytes(b"PK"),
    "record": lambda folder: (folder / "hetsuite.json").write_bytes(bytes(100)),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in ("weights", "critic") else pytest.mark.thorough) for kind in DAMAGE]
)
def test_a_damaged_checkpoint_is_set_aside_for_the_last_whole_one(tmp_path, tiny_model, whole, capsys, kind):
    run = shutil.copytree(whole, tmp_path / "run")
    DAMAGE[kind](run / "checkpoint-3")
    (run / "args.json").write_text("")
    assert len(train(tmp_path, tiny_model(), **PPO).steps) == 1
    said = capsys.readouterr().out
    assert f"Warning: {run}/checkpoint-3/" in said and f"Resuming from {run}/checkpoint-2." in said
    assert f"{run}/args.json is damaged" in said
    assert names(run) == ["checkpoint-1", "checkpoint-2", "checkpoint-3", "damaged-checkpoint-3"]
    assert outcome(run) == outcome(whole)


def test_steps_do_not_wait_for_the_checksums_but_saves_do(tmp_path, tiny_model, whole, monkeypatch):
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "checkpoint-3")
    zero_the_middle(run / "checkpoint-2" / "model.safetensors")
    stepped, read, step = threading.Event(), damage.check_contents, RunLog.step
    monkeypatch.setattr(damage, "check_contents", lambda *given: (stepped.wait(120), read(*given)))
    monkeypatch.setattr(RunLog, "step", lambda *given, **more: (step(*given, **more), stepped.set()))
    assert len(train(tmp_path, tiny_model(), **PPO).steps) == 3  # one in vain, and two from the first checkpoint
    assert outcome(run) == outcome(whole)


def test_a_run_with_no_whole_checkpoint_is_refused_until_it_is_restarted(tmp_path, tiny_model, whole):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    for step in (1, 2, 3):
        (run / f"checkpoint-{step}" / "model.safetensors").write_bytes(b"")
    before = {path.name for path in run.iterdir()}
    with pytest.raises(ConfigError, match=r"model.safetensors has 0 bytes.* no other whole checkpoint.*--restart"):
        train(tmp_path, tiny_model(), **PPO)
    with pytest.raises(ConfigError, match="model.safetensors has 0 bytes"):
        hetsuite.export(run)

    config = load_config(tmp_path / "config.yaml")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_RESTART_COUNT", "1")
        assert clear_folder(config) is None
    with pytest.raises(ConfigError, match="which --restart would move aside"):
        clear_folder(load_config(tmp_path / "config.yaml", [f"model={run}/checkpoint-1"]))
    aside = clear_folder(config)
    assert {path.name for path in aside.iterdir()} == before - {"notes.txt"}
    assert {path.name for path in run.iterdir()} == {"notes.txt", aside.name}


def test_edited_code_and_another_lag_are_noted(tmp_path, tiny_model, capsys):
    (tmp_path / "scale_of_mine.py").write_text("SCALE = 1\n")
    (tmp_path / "mine.py").write_text(
        "from scale_of_mine import SCALE\n"
        "def odd(completion_ids):\n    return [SCALE * (c[0] % 2) for c in completion_ids]"
    )
    settings = dict(recipe="grpo", reward_funcs=[f"{tmp_path}/mine.py:odd"], rollout={"gpus": 1}, **QUICK)
    train(tmp_path, tiny_model(), train_iters=1, **settings)
    (tmp_path / "scale_of_mine.py").write_text("SCALE = 2\n")
    trace = train(tmp_path, tiny_model(), train_iters=3, max_lag=1, **settings)
    changed = "scale_of_mine.py was edited; `max_lag` was 0 and is 1; "
    changed += '`rollout_importance_sampling_mode` was null and is "token_truncate"'
    assert [row.get("changed") for row in trace.rows] == [None, changed, None]
    assert changed in capsys.readouterr().out


def test_a_step_that_is_trained_again_is_merged_again(tmp_path, tiny_model):
    first = train(tmp_path, tiny_model(), **LORA).checkpoint
    old = parity.load(f"{first}-merged")(IDS).logits
    first.rename(tmp_path / "elsewhere")
    again = train(tmp_path, tiny_model(), lr=0, **LORA)
    torch.testing.assert_close(parity.load(f"{first}-merged")(IDS).logits, parity.load(tiny_model())(IDS).logits)
    torch.testing.assert_close(parity.load(next(first.parent.glob("replaced-*-merged")))(IDS).logits, old)
    stops = json.loads((again.checkpoint / "generation_config.json").read_text())["eos_token_id"]
    assert stops == parity.load(f"{first}-merged").generation_config.eos_token_id


def test_a_diverged_run_keeps_its_last_healthy_checkpoint_and_goes_on_from_it_at_another_rate(tmp_path, tiny_model):
    """The warm-up's first step has the rate 0, and the second ruins the weights."""
    run, settings = tmp_path / "run", QUICK | dict(save_steps=1, save_total_limit=3, lr_warmup_iters=1)
    with pytest.raises(RunError, match="lower `lr`"):
        train(tmp_path, tiny_model(), lr=1e6, train_iters=30, **settings)
    assert len(names(run)) == 4 and "checkpoint-1" in names(run)
    with pytest.raises(ConfigError, match="`seed` was"):
        train(tmp_path, tiny_model(), seed=1, **settings)

    resumed = train(tmp_path, tiny_model(), train_iters=3, **settings)
    assert len(resumed.steps) == 2 and "`lr` was 1000000.0 and is 0.01" in resumed.column("changed")[0]
    assert sum(name.startswith("diverged-") for name in names(run)) == 3
    assert resumed.column("loss") == train(tmp_path / "unbroken", tiny_model(), train_iters=3, **settings).column(
        "loss"
    )
    for step in (2, 3):  # as after a kill before the next save
        shutil.rmtree(run / f"checkpoint-{step}")
    assert len(train(tmp_path, tiny_model(), **settings).steps) == 1


def test_a_better_step_that_was_not_saved_is_named(tmp_path, tiny_model, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", "sft", 4)
    settings = dict(dataset=rows, val_dataset=rows, eval_steps=1, metric_for_best_model="loss", greater_is_better=True)
    train(tmp_path, tiny_model(), **settings, **QUICK)
    said = capsys.readouterr().out
    assert "chosen among the saved steps" in said and "step 1 had a better eval_loss" in said


def test_rows_that_a_full_disk_held_back_are_written_at_the_end(tmp_path, tiny_model, monkeypatch):
    samples, step = tmp_path / "run" / "completions.jsonl", RunLog.step

    def on_a_full_disk(*given, **more):
        samples.symlink_to("/dev/full")
        step(*given, **more)
        samples.unlink()

    monkeypatch.setattr(RunLog, "step", on_a_full_disk)
    trace = train(tmp_path, tiny_model(), recipe="grpo", **QUICK)
    assert [row["step"] for row in trace.completions] == [1] * 4 + [2] * 4


def test_a_run_whose_folder_is_renamed_saves_there_and_stops(tmp_path, tiny_model):
    (tmp_path / "mover.py").write_text(
        "import pathlib\nhere = pathlib.Path(__file__).parent\n"
        "def move(completion_ids):\n"
        "    if (here / 'run/checkpoint-1').exists() and not (here / 'moved').exists():\n"
        "        (here / 'run').rename(here / 'moved')\n"
        "    return [ids[0] % 2 for ids in completion_ids]\n"
    )
    settings = dict(recipe="grpo", reward_funcs=[f"{tmp_path}/mover.py:move"], save_steps=1, async_save=False)
    path, moved = write_config(tmp_path, tiny_model(), train_iters=3, **settings), tmp_path / "moved"
    assert f"Saved step 2 and stopped, since its folder was moved to {moved}" in finish(launch(path), tmp_path, 1)
    assert not (tmp_path / "run").is_symlink() and not (tmp_path / "run").exists()
    assert hetsuite.status(moved)["state"] == "stopped"
    finish(launch(path, f"output_dir={moved}"), tmp_path)
    assert [row["step"] for row in read_lines(moved / "logging.jsonl")] == [1, 2, 3]
    assert {row["step"] for row in read_lines(moved / "completions.jsonl")} == {1, 2, 3}


def test_restart_starts_afresh_and_keeps_the_earlier_run(tmp_path, tiny_model):
    path, run = write_config(tmp_path, tiny_model(), train_iters=1), tmp_path / "run"
    finish(launch(path), tmp_path)
    assert "--restart" in finish(launch(path, "seed=7"), tmp_path, 2)
    restarted = commands.hetsuite("run", path, "seed=7", "--restart")
    assert restarted.returncode == 0 and "The earlier run is now in" in restarted.stderr, restarted.stderr
    (earlier,) = run.glob("before-*")
    seeds = [json.loads((folder / "args.json").read_text())["seed"] for folder in (earlier, run)]
    assert seeds[0] != seeds[1] == 7 and (earlier / "checkpoint-1").exists()
