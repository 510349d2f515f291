"""What the tests of the offline recipes share. A reference reads the rows' text, never the suite's tokens."""

import copy
import json
import random
import string

import pytest
import torch
import transformers

from suite.engine.initial import initial_weight
from tests.support import harness, parity
from tests.support.harness import layout

LORA = {"tuner_type": "lora", "lora_rank": 4, "lora_alpha": 8}
SMALL = {"num_hidden_layers": 2}


def case(name, *values, strict=False, **settings):
    """The parameters `*values, settings` of one run."""
    ranks = settings.get("train", {}).get("gpus", 1)
    return pytest.param(*values, settings | {"strict": strict}, id=name, marks=[pytest.mark.slow] if ranks > 1 else [])


def in_each_layout(name, *values, **settings):
    return [
        case(f"{name}-one", *values, strict=True, **settings),
        case(f"{name}-dp2", *values, **layout(dp=2), **settings),
        case(f"{name}-tp2-pp2", *values, **layout(tp=2, pp=2, sequence_parallel=True), **settings),
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def words(seed=0):
    """A function that draws texts of varied lengths, no two alike."""
    rng, endings = random.Random(seed), iter(range(10**6))
    return lambda: "".join(rng.choices(string.ascii_lowercase, k=rng.choice([1, 2, 5, 9]))) + str(next(endings))


def classifier(folder):
    """A language model with the score head that a run with the default seed starts from."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, pad_token_id=0, dtype=torch.float32
    )
    model.score.weight.data.copy_(initial_weight("score.weight", model.score.weight.shape, 42))
    return model


def train_and_compare(folder, source, rows, loss, model=None, **settings):
    """Train on `rows` and validate on the first three, which are less than a batch.

    `loss(model, start, rows, config)` is the reference. Return the trace and the trained reference model.
    """
    files = {"dataset": write(folder / "rows.jsonl", rows), "val_dataset": write(folder / "val.jsonl", rows[:3])}
    trace = harness.train(folder, source, **files, **settings)
    config, model = trace.config, model or parity.load(source)
    start, size = copy.deepcopy(model), config.batch.global_batch_size

    def of_step(model, start, trace, step):
        return loss(model, start, [rows[i % len(rows)] for i in range((step - 1) * size, step * size)], config)

    model = parity.assert_matches(trace, of_step, model)
    with torch.no_grad():
        wanted = loss(model, start, rows[:3], config).item()
    assert trace.column("eval_loss")[-1] == pytest.approx(wanted, abs=1e-4)
    return trace, model


def assert_scores(checkpoint, texts, wanted, source=None):
    """A classifier, or an adapter on `source`, gives these scores alone and padded on either side."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    if source:
        import peft

        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            checkpoint, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
    else:
        model = parity.load(checkpoint, transformers.AutoModelForSequenceClassification)
    assert len({len(tokenizer(text).input_ids) for text in texts}) > 1
    found = [torch.cat([model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts])]
    for side in ("right", "left"):
        found.append(model(**tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")).logits[:, 0])
    for scores in found:
        torch.testing.assert_close(scores, torch.as_tensor(wanted), atol=1e-5, rtol=0)
