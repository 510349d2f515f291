"""Who writes what of a checkpoint, and what a step waits for: by counts, never by times."""

import json
import math
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
import torch
import transformers

from suite.checkpoint import export
from suite.checkpoint.checkpoints import Checkpoint
from suite.checkpoint.merging import Merges
from suite.controller.run_log import RunLog
from suite.models.families import read_architecture
from suite.weights.dealing import Bundle, deal
from tests.support import parity, published, real_size
from tests.support.harness import layout, read_lines, train
from tests.support.published import read_files

PROBES = ["tests.support.small_buffers"]
THOROUGH = pytest.mark.thorough


@pytest.mark.parametrize(
    ("name", "ranks", "writers"),
    [("0.6B", 1, 1), ("0.6B", 16, 4), ("8B", 1, 1), ("8B", 16, 16), ("30B-A3B", 32, 32), ("235B-A22B", 128, 128)],
)
def test_real_models_are_dealt_evenly(tmp_path, name, ranks, writers):
    real_size.write_models(tmp_path)
    shapes = read_architecture(tmp_path / f"Qwen/Qwen3-{name}").shapes()
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    shards = deal([Bundle([name], size) for name, size in sizes.items()], ranks)
    assert sorted(name for shard in shards for name in shard.names) == sorted(shapes)
    loads = dict.fromkeys(range(0, ranks, ranks // writers), 0)
    for shard in shards:
        assert sum(sizes[name] for name in shard.names) <= 2**31
        loads[shard.rank] += sum(sizes[name] for name in shard.names)
    assert max(loads.values()) <= sum(sizes.values()) / writers + max(sizes.values())


def check_index(checkpoint):
    index, found = json.loads((checkpoint / "model.safetensors.index.json").read_text()), read_files(checkpoint)
    assert index["weight_map"].keys() == found.keys()
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in found.values())
    on_disk = {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if path.is_file()}
    assert Checkpoint.open(checkpoint).record.files.keys() == on_disk - {"hetsuite.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen3", layout(dp=2)),
        pytest.param("qwen3_moe", layout(dp=2, ep=2), marks=THOROUGH),
        pytest.param("qwen2", layout(tp=2, dp=2), marks=THOROUGH),
        pytest.param("llama", layout(pp=2, cp=2), marks=THOROUGH),
    ],
)
def test_each_rank_writes_its_share_and_a_step_waits_only_for_the_copy(tmp_path, tiny_model, family, split):
    """A checkpoint of the second step is written while the third changes the weights, and is then resumed from."""
    model, settings = tiny_model(family), dict(tensors=False, save_steps=1, train_iters=3)
    plain = train(tmp_path / "plain", model, **settings)
    dealt = train(tmp_path, model, strict=True, probes=PROBES, **settings | split)
    second = dealt.checkpoint.with_name("checkpoint-2")
    expected = parity.read_weights(plain.checkpoint.with_name("checkpoint-2"))
    assert parity.largest_difference(parity.stored(parity.load(second)), expected) < parity.FLOAT32["weight"]
    check_index(second)

    ranks, sizes = split["train"]["gpus"], [weight.nbytes for weight in expected.values()]
    copied = 0
    for rank in range(ranks):
        files = read_lines(tmp_path / f"files-{rank}.jsonl")
        written = sum(file["bytes"] for file in files if "checkpoint-2" in file["checkpoint"])
        assert abs(written - sum(sizes) / ranks) <= max(sizes)
        first, later, last = read_lines(tmp_path / f"saves-{rank}.jsonl")
        assert first.keys() == {"copied", "pinned"} and first["copied"] <= first["pinned"] < 1.2 * first["copied"]
        assert later == {"copied": first["copied"]}, "the pinned blocks are used again"
        assert last["waits for the disk"] and "pinned" not in last
        copied += later["copied"]
    assert copied == 3 * sum(sizes), "the weights and two moments cross to the host once"

    (dealt.checkpoint / "hetsuite.json").unlink()
    resumed = train(tmp_path, model, **settings)
    assert len(resumed.steps) == 1
    weights = (parity.read_weights(run.checkpoint) for run in (resumed, plain))
    assert parity.largest_difference(*weights) < parity.FLOAT32["weight"]


@pytest.mark.slow
def test_stacked_and_untrained_tensors_are_dealt_too(tmp_path):
    source = published.save_wrapped(tmp_path / "source", "qwen3_5_moe")
    saved = train(tmp_path, source, lr=0, train_iters=1, tensors=False, probes=PROBES, **layout(dp=2, ep=2)).checkpoint
    torch.testing.assert_close(read_files(saved), read_files(source), rtol=0, atol=0)
    check_index(saved)
    _, report = transformers.Qwen3_5MoeForConditionalGeneration.from_pretrained(saved, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]


def folders(run):
    return sorted(path.name for path in run.glob("*checkpoint*"))


@pytest.mark.slow
def test_steps_and_saves_go_on_while_lora_is_merged(tmp_path, tiny_model, monkeypatch):
    """The first merge lasts until the last step. Its checkpoint outlives the limit for that long."""
    stepped, write, step, seen = threading.Event(), export.write_weights, RunLog.step, []

    def slow_write(*given):
        assert stepped.wait(60)
        write(*given)

    def noted_step(log, row, *given, **more):
        step(log, row, *given, **more)
        if row["step"] == 4:
            seen.extend(folders(tmp_path / "run"))
            stepped.set()

    monkeypatch.setattr(export, "write_weights", slow_write)
    monkeypatch.setattr(RunLog, "step", noted_step)
    settings = dict(tuner_type="lora", train_iters=4, save_steps=1, save_total_limit=2, async_save=False)
    train(tmp_path, tiny_model(), tensors=False, **settings)
    assert [name for name in seen if not name.startswith(".")] == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert folders(tmp_path / "run") == ["checkpoint-3", "checkpoint-3-merged", "checkpoint-4", "checkpoint-4-merged"]


@pytest.mark.slow
def test_a_merge_that_is_cut_short_leaves_nothing_and_is_done_on_resuming(tmp_path, tiny_model, monkeypatch):
    settings = dict(tuner_type="lora", train_iters=1, tensors=False)
    checkpoint = Checkpoint.open(train(tmp_path, tiny_model(), merge_lora=False, **settings).checkpoint)
    merges, write = Merges(Path(tiny_model())), export.write_weights
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_weights", lambda *given: (merges._cancelled.wait(60), write(*given)))
        merges.add(checkpoint)
        assert merges.start_next()
        merges.close()
    with pytest.raises(CancelledError):
        merges.idle(wait=True)
    assert folders(tmp_path / "run") == ["checkpoint-1"]
    assert not train(tmp_path, tiny_model(), **settings).steps
    assert folders(tmp_path / "run") == ["checkpoint-1", "checkpoint-1-merged"]
