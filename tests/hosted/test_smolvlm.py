"""A published vision-language model, by its name."""

import json

import PIL.Image
import pytest
import torch
import transformers

from tests.support.harness import ROOT, train

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALLER = dict(size={"longest_edge": 1024})  # three tiles of a wide picture
pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.timeout(1800)]


def test_its_loss_is_transformers(tmp_path):
    PIL.Image.open(ROOT / "docs" / "quickstart.png").convert("RGB").resize((700, 300)).save(tmp_path / "chart.jpg")
    PIL.Image.open(ROOT / "configs" / "shapes" / "00.png").crop((0, 32, 128, 96)).save(tmp_path / "shape.png")
    answers = {"chart.jpg": "Three rising lines.", "shape.png": "A shape on white."}
    rows = [{"prompt": "<image>What is this?", "completion": text, "images": [name]} for name, text in answers.items()]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = dict(tuner_type="lora", merge_lora=False, train_iters=1, global_batch_size=2, stall_timeout=900)
    trace = train(tmp_path, SMOLVLM, dataset=tmp_path / "rows.jsonl", processor_kwargs=SMALLER, **settings)

    processor = transformers.AutoProcessor.from_pretrained(trace.checkpoint, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    losses = []
    for name, text in answers.items():
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": text}]},
        ]
        whole = processor.apply_chat_template(chat).removesuffix("\n")
        inputs = processor(text=whole, images=PIL.Image.open(tmp_path / name), return_tensors="pt")
        assert inputs["pixel_values"].size(1) == 3
        labels, count = inputs["input_ids"].clone(), len(processor.tokenizer.encode(f" {text}<end_of_utterance>"))
        labels[:, :-count] = -100
        with torch.no_grad():
            losses += [model(**inputs, labels=labels).loss.item()] * count
    print(trace.column("loss"), sum(losses) / len(losses))
    assert trace.column("loss") == pytest.approx([sum(losses) / len(losses)], abs=1e-4)
