import json
import re
import subprocess
import sys

import PIL.Image
import pytest
import torch
import transformers

from suite.common.errors import ConfigError
from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from suite.data.image_processor import ImageProcessor, read_image
from tests.support import vision
from tests.support.harness import read_lines, write_config

pytestmark = pytest.mark.slow


def load(folder, model, **settings):
    settings = {"dataset": vision.write_rows(folder, settings.get("recipe", "sft"), count=4)} | settings
    config, models = load_checked(write_config(folder, model, **settings), ())
    return read_inputs(config).data, models["policy"]


@pytest.mark.parametrize("family", ["gemma3", pytest.param("idefics3", marks=pytest.mark.thorough)])
def test_tokens_and_pixels_are_those_of_the_models_processor(tmp_path, family):
    data, model = load(tmp_path, vision.saved(family))
    processor = transformers.AutoProcessor.from_pretrained(vision.saved(family), backend="pil")
    for row, example in zip(read_lines(tmp_path / "rows.jsonl"), data.train, strict=True):
        text = processor.tokenizer.apply_chat_template(row["messages"], tokenize=False)
        pictures = [[PIL.Image.open(tmp_path / name) for name in row["images"]]] if row["images"] else None
        wanted = processor(text=text.replace("<image>", processor.image_token), images=pictures, return_tensors="pt")
        (branch,) = example.group.branches
        tokens = torch.from_numpy(branch.tokens)
        assert tokens.where(tokens >= 0, model.tower.image_token).tolist() == wanted["input_ids"][0].tolist()
        if pictures:
            own = [ImageProcessor(model.tower).inputs(image)["pixel_values"] for image in example.group.images]
            assert torch.equal(torch.cat([each.flatten() for each in own]), wanted["pixel_values"].flatten())


def test_max_pixels_scales_an_image_down(tmp_path):
    data, _ = load(tmp_path, vision.saved("qwen3_vl"), max_pixels=24)
    (image,) = data.train[0].group.images
    assert image.size == read_image(image).size == (6, 4)


def test_a_worker_notices_an_image_that_has_changed(tmp_path):
    (image,) = load(tmp_path, vision.saved("qwen3_vl"))[0].train[0].group.images
    PIL.Image.new("RGB", (12, 8)).save(image.path)
    with pytest.raises(ConfigError, match="0.png has changed"):
        read_image(image)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", dict(strict=True), "no vision tower"),
        ("llama", dict(freeze_llm=True), "nothing to train"),
        ("qwen3_vl", dict(freeze_llm=True), "nothing to train"),
        ("qwen3_vl", dict(processor_kwargs={"max_pixel": 4}), "has `max_pixel`"),
        ("gemma3", dict(processor_kwargs={"image_seq_length": 3}), "16 patches and 3 tokens"),
        ("qwen3_vl", dict(tuner_type="lora", target_modules="qkv"), "those layers are frozen"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, tiny_model, family, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, tiny_model() if family == "llama" else vision.saved(family), **settings)


@pytest.mark.thorough
def test_ten_times_the_image_rows_leave_the_controllers_memory_flat(tmp_path):
    def peak_mib(count):
        (folder := tmp_path / str(count)).mkdir()
        with (folder / "pictures.jsonl").open("w") as rows:
            for number in range(count):
                PIL.Image.new("RGB", (512, 512), (number % 256, number // 256, 0)).save(folder / f"{number}.png")
                print(json.dumps({"question": "<image>what?", "answer": "a", "image": f"{number}.png"}), file=rows)
        path = write_config(folder, vision.saved("qwen3_vl"), dataset=folder / "pictures.jsonl", max_pixels=96)
        code = "import hetsuite, sys; hetsuite.run(sys.argv[1]); print(open('/proc/self/status').read())"
        status = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    load(tmp_path, vision.saved("qwen3_vl"))  # the model's check is then cached for both
    few, many = peak_mib(200), peak_mib(2000)
    print(f"{few:.0f} MiB with 200 rows, and {many:.0f} with 2000")
    assert many < 1.05 * few  # the further rows' pixels would be 1350 MiB
