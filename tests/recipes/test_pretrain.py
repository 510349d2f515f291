"""Pre-training equals transformers' own language-modelling loss."""

import pytest
import torch

from tests.support import harness, parity, tiny
from tests.support.harness import layout
from tests.support.references import LORA, SMALL, case, in_each_layout, train_and_compare, words, write

word = words()
ROWS = [{"text": " ".join(word() for _ in range(1 + index % 5))} for index in range(16)]
TOKENIZER = tiny.tokenizer()


def transformers_loss(model, start, rows, config):
    batch = TOKENIZER([row["text"] + TOKENIZER.eos_token for row in rows], padding=True, return_tensors="pt")
    return model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss


@pytest.mark.parametrize(
    "settings", [*in_each_layout("pretrain"), case("lora-cp2", strict=True, **layout(cp=2), **LORA)]
)
def test_pretraining_equals_transformers(tmp_path, tiny_model, settings):
    train_and_compare(tmp_path, tiny_model(**SMALL), ROWS, transformers_loss, recipe="pretrain", **settings)


def test_a_long_document_in_pieces_has_each_token_predicted_once(tmp_path, tiny_model):
    source, text = tiny_model(**SMALL), "the quick brown fox jumps over it"
    rows = write(tmp_path / "rows.jsonl", [{"text": text}])
    trace = harness.train(tmp_path, source, recipe="pretrain", dataset=rows, max_length=10, train_iters=None)

    ids, model = torch.tensor([TOKENIZER(text + TOKENIZER.eos_token).input_ids]), parity.load(source)
    pieces = [ids[:, start : start + 10] for start in (0, 9, 18, 27)]
    total = sum(model(piece, labels=piece).loss.item() * (piece.size(1) - 1) for piece in pieces)
    assert trace.column("tokens") == [33]
    assert trace.column("loss") == pytest.approx([total / 33], abs=1e-5)


@pytest.mark.slow
def test_an_epoch_shorter_than_a_batch_trains_on_each_row_once(tmp_path, tiny_model):
    source, rows = tiny_model(**SMALL), write(tmp_path / "rows.jsonl", ROWS[:3])
    trace = harness.train(
        tmp_path, source, recipe="pretrain", dataset=rows, train_iters=None, global_batch_size=4, **layout(dp=2)
    )
    assert len(trace.steps) == 1
    parity.assert_matches(trace, lambda model, *_: transformers_loss(model, None, ROWS[:3], None))
