import io
import sys

import pytest

from launchers.cli.preview import show


@pytest.mark.parametrize(
    ("encoding", "marked"),
    [("utf-8", "⟦[red]é\\x1b[2J :smile:<|im_end|>⟧"), ("ascii", "[[[red]\\xe9\\x1b[2J :smile:<|im_end|>]]")],
)
def test_trained_tokens_are_marked_and_text_stays_text(model, load, monkeypatch, encoding, marked):
    rows = [{"query": "one", "response": "[red]é\x1b[2J :smile:"}, {"query": "a", "response": "b"}, {"query": "c"}]
    data = load(rows)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), encoding))
    show(data, model().tokenizer(), 1)
    output.seek(0)
    shown = output.read()
    assert f"<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n{marked}\n" in shown
    assert "rows.jsonl:1" in shown and "rows.jsonl:2" not in shown and "rows.jsonl:3" in shown
    assert "Kept 2 for training and 0 for validation; dropped 1." in shown
