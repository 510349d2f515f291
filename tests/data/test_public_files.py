"""Public data sets, unchanged, load without any key. HETSUITE_SAMPLE_DATA names their folder."""

import pytest

from tests.support.harness import SAMPLE_DATA


@pytest.mark.parametrize(
    ("name", "kind", "kept", "dropped"),
    [
        ("gsm8k/test.jsonl", "prompt", 1319, 0),
        ("gsm8k/test.jsonl", "chat", 1319, 0),
        ("alpaca/instruction-data.json", "chat", 1100, 0),
        ("sharegpt/dummy_conversation.json", "chat", 500, 0),
        ("messages/stock-train-hallucination.jsonl", "chat", 96, 0),
        ("preference/instruction-data-with-preference.json", "pair", 1094, 6),
        ("retrieval/nq.jsonl", "embedding", 10, 0),
        ("retrieval/nq.jsonl", "generative_reranker", 10, 0),
        ("retrieval/xquad.en.json#50", "reranker", 50, 0),
        ("text/wiki_demo.txt", "text", 30, 0),
    ],
)
@pytest.mark.slow
def test_a_public_file_loads(load, name, kind, kept, dropped):
    if not (SAMPLE_DATA / name.partition("#")[0]).exists():
        pytest.skip(f"the public sample {name} is not in {SAMPLE_DATA}; set HETSUITE_SAMPLE_DATA")
    data = load(str(SAMPLE_DATA / name), kind, "qwen3", max_length=2**17)
    assert (len(data.train), data.dropped) == (kept, dropped)
