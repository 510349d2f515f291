import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from suite.checkpoint import checkpoints
from suite.common.errors import ConfigError
from suite.weights import files
from tests.support import parity, tiny
from tests.support.harness import layout, train, unmeasured

SCHEDULE = dict(
    train_iters=4, lr_decay_style="cosine", lr_decay_iters=4, lr_warmup_iters=1, dataset_shuffle=True, tensors=False
)
slow = pytest.mark.slow


def difference(first, second):
    return parity.largest_difference(*(parity.read_weights(trace.checkpoint) for trace in (first, second)))


CHANGES = {
    "tp2-to-pp2": ("llama", layout(tp=2), layout(pp=2), {}),
    "interleaved-to-tp2-dp2": ("qwen2", layout(pp=2, vpp=2, dp=2), layout(tp=2, dp=2, overlap_param_gather=True), {}),
    "ep2-to-tp2": ("qwen3_moe", layout(dp=2, ep=2), layout(tp=2), {}),
    "lora-grpo": ("qwen3", layout(tp=2), layout(cp=2), dict(tuner_type="lora", recipe="grpo")),
}
IN_CI = [("strict", "tp2-to-pp2"), ("plain", "interleaved-to-tp2-dp2"), ("plain", "ep2-to-tp2")]


@slow
@pytest.mark.parametrize(
    ("check", "change"),
    [
        pytest.param(check, change, marks=[] if (check, change) in IN_CI else [pytest.mark.thorough])
        for check in ("plain", "strict")
        for change in CHANGES
    ],
)
def test_resuming_in_another_layout_equals_an_unbroken_run(tmp_path, tiny_model, check, change):
    family, before, after, common = CHANGES[change]
    strict = check == "strict"
    model, common = tiny_model(family), SCHEDULE | common
    unbroken = train(tmp_path / "unbroken", model, **common)
    train(tmp_path / "broken", model, strict, **common | before | {"train_iters": 2})
    resumed = train(tmp_path / "broken", model, strict, **common | after)
    assert len(resumed.steps) == 2 and resumed.column("step") == [1, 2, 3, 4]
    assert resumed.column("lr") == unbroken.column("lr")
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-5)
    assert difference(resumed, unbroken) < 1e-4


@pytest.mark.parametrize(
    "common",
    [
        dict(recipe="grpo"),
        pytest.param(layout(dp=2, torch_dtype="bfloat16", offload_optimizer=True, offload_model=True), marks=slow),
        pytest.param(layout(tp=2, tuner_type="lora", lora_dropout=0.3), marks=slow),
    ],
    ids=["grpo", "bfloat16", "lora-dropout"],
)
def test_resuming_past_a_half_written_checkpoint_is_exact(tmp_path, tiny_model, common):
    common = SCHEDULE | common | dict(save_steps=2)
    unbroken = train(tmp_path, tiny_model(), **common)
    weights, rows = parity.read_weights(unbroken.checkpoint), unbroken.rows
    (unbroken.checkpoint / "hetsuite.json").unlink()
    with (tmp_path / "run" / "logging.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')

    resumed = train(tmp_path, tiny_model(), **common)
    assert len(resumed.steps) == 2
    assert parity.largest_difference(parity.read_weights(resumed.checkpoint), weights) == 0
    assert unmeasured(resumed.rows) == unmeasured(rows)
    assert not train(tmp_path, tiny_model(), **common).steps, "a finished run has nothing left to do"


def test_a_failed_save_leaves_the_only_checkpoint_whole(tmp_path, tiny_model, monkeypatch):
    train(tmp_path, tiny_model(), train_iters=1, save_total_limit=1)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints.os, "fsync", full_disk)
        train(tmp_path, tiny_model(), save_total_limit=1)
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-1"]
    assert len(train(tmp_path, tiny_model(), save_total_limit=1).steps) == 1
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-2"]


def test_another_experiment_is_refused_by_name(tmp_path, tiny_model):
    first = train(tmp_path, tiny_model(), train_iters=1)
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.json*")}
    other = tiny.write_rows(tmp_path / "other.jsonl", "sft", seed=5)
    for change, message in [
        ({"lr": 0.5}, "`lr` was 0.01 and is 0.5"),
        ({"recipe": "pretrain", "dataset": tiny.write_rows(tmp_path / "text.jsonl", "pretrain")}, "`recipe` was 'sft'"),
        ({"dataset": other}, "the rows of `dataset` differ"),
        ({"torch_dtype": "bfloat16"}, "`torch_dtype` was 'float32'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(tmp_path, tiny_model(), **change)
    assert before == {path: path.read_bytes() for path in before}

    record = first.checkpoint / "hetsuite.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(ConfigError, match="format version 2"):
        train(tmp_path, tiny_model())


def test_a_source_with_a_spare_weight_exports_whole_and_one_that_lacks_a_weight_is_refused(tmp_path, tiny_model):
    source = shutil.copytree(tiny_model("qwen2"), tmp_path / "source")
    shard = sorted(source.glob("*.safetensors"))[-1]
    weights = {name: weight.clone() for name, weight in load_file(shard).items()}
    save_file(weights | {"mtp.head.weight": torch.ones(3)}, shard)
    checkpoint = train(tmp_path / "spare", source, lr=0, train_iters=1).checkpoint
    assert (
        parity.largest_difference(parity.stored(parity.load(checkpoint)), parity.read_weights(tiny_model("qwen2"))) == 0
    )
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} <= {
        path.name for path in checkpoint.iterdir()
    }

    missing, _ = weights.popitem()
    save_file(weights, shard)
    with pytest.raises(ConfigError, match=f"{missing} is missing"):
        train(tmp_path / "lacking", source)


def test_large_models_are_written_in_shards(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 40_000)
    weights = parity.read_weights(tiny_model("mixtral"))
    files.write_weights(tmp_path, weights.items())
    shutil.copy(tiny_model("mixtral") / "config.json", tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 5
    assert parity.largest_difference(parity.stored(parity.load(tmp_path)), weights) == 0
