"""What each kind of recipe gets from each form of row."""

import numpy as np
import pytest

from suite.common.errors import ConfigError

SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
PROMPT = SYSTEM + "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def texts(model, group):
    return [model.text(group.prefix), *(model.text(branch.tokens) for branch in group.branches)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("one"), assistant("two")]},
        {"messages": [user([{"type": "text", "text": "on"}, {"type": "text", "text": "e"}]), assistant("two")]},
        {"messages": str([user("one"), assistant("two")])},
        {"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]},
        {"conversation": [{"human": "one", "assistant": "two"}]},
        {"instruction": "one", "input": "", "output": "two"},
        {"instruction": "", "input": "one", "output": "two"},
        {"query": "one", "response": "two", "history": []},
        {" Question": "one", "ANSWER": "two", "id": [1, {}]},
        {"prompt": "one", "completion": "two"},
        {"prompt": [user("one")], "completion": [assistant("two")]},
        [user("one"), assistant("two")],
    ],
)
def test_every_chat_form_gives_the_same_example(model, load, row):
    (example,) = load([row]).train
    assert texts(model(), example.group) == ["", PROMPT + "two<|im_end|>\n"]
    assert model().trained(example.group.branches[0]) == ["two<|im_end|>"]


def test_alpaca_input_history_and_system_are_placed(model, load):
    row = {"system": "s", "history": [["a", "b"]], "instruction": "one", "input": "two", "output": 3}
    turns = [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("one\ntwo"), assistant("3")]
    expected = model().hf.apply_chat_template(turns, return_dict=False)
    assert load([row]).train[0].group.branches[0].tokens.tolist() == expected


@pytest.mark.parametrize("answer", ['[{"from": "Oslo"}]', '{"role": "user", "content": "x"}', "[1, 2]"])
def test_an_answer_that_is_json_stays_text(model, load, answer):
    (branch,) = load([{"query": "one", "response": answer}]).train[0].group.branches
    assert model().trained(branch) == [answer + "<|im_end|>"]


def test_rival_columns_are_reported_and_columns_chooses(model, load):
    rows = [{"problem": "one", "solution": "two", "answer": "three"}]
    assert "`solution` is read and `answer` is not" in load(rows).notices[0]
    (branch,) = load(rows, columns={"answer": "response"}).train[0].group.branches
    assert model().trained(branch) == ["three<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"query": "one", "response": " ", "text": "two"}, "has no answer"),
        ({"q": "one", "a": "two"}, "columns: {yours: query}"),
        ({"text": "one"}, "recipe: pretrain"),
        ({"messages": [user(""), assistant("two")]}, "prompt is empty"),
        ({"messages": [user("one"), assistant("")]}, "assistant turn is empty"),
        ({"messages": [{"role": "robot", "content": "one"}]}, "'robot'"),
        ({"messages": [user([{"type": "image_url"}]), assistant("two")]}, "takes none"),
        ({"messages": [user("one"), assistant("two") | {"loss_scale": 2}]}, "`loss_scale` is not"),
        ({"messages": "one"}, "not a list"),
        ({"query": "one", "response": {"a": 1}}, "answer is not text"),
        ({"query": "one", "Query": "two", "response": "a"}, "differ only in spelling"),
        ({"query": "\ud83d", "response": "a"}, "not valid Unicode"),
        (7, "not an object"),
    ],
)
def test_a_bad_row_is_dropped_with_its_place_and_reason(load, row, reason):
    rows = [{"query": "one", "response": "two"}, row]
    data = load(rows)
    assert (len(data.train), data.dropped) == (1, 1)
    assert reason in data.notices[0] and "rows.jsonl:2" in data.notices[0]
    with pytest.raises(ConfigError, match="rows.jsonl:2: ") as refusal:
        load(rows, strict=True)
    assert reason in str(refusal.value)


def test_prompts_keep_their_form_and_their_columns(model, load):
    rows = [
        {"question": "one", "answer": "2", "Level": float("nan"), "big": 2**70},
        {"messages": [user("one"), assistant("two")]},
        {"prompt": [user("one"), assistant("two")], "solution": {"x": [1]}},
    ]
    examples = list(load(rows, "prompt").train)
    assert [texts(model(), example.group) for example in examples] == [[PROMPT]] * 3
    assert [example.prompt for example in examples] == ["one", [user("one")], [user("one")]]
    assert [example.columns for example in examples] == [
        {"question": "one", "answer": "2", "Level": None, "big": str(2**70)},
        {"solution": "two"},
        {"solution": {"x": [1]}},
    ]


@pytest.mark.parametrize("max_length", [2, 3, 5, 6, 64])
def test_a_split_document_scores_every_token_but_the_first_once(model, load, max_length):
    pieces = [e.group.branches[0] for e in load([{"text": " one two three four"}], "text", "base", max_length).train]
    assert max(len(piece.tokens) for piece in pieces) == min(max_length, 6)
    assert not any(piece.scored[0] for piece in pieces)
    targets = np.concatenate([piece.tokens[piece.scored] for piece in pieces])
    assert model("base").text(targets) == " one two three four</s>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "one", "chosen": "yes no", "rejected": "yes yes"},
        {"instruction": "one", "output": "unused", "chosen": "yes no", "rejected": "yes yes"},
        {"prompt": [user("one")], "chosen": [assistant("yes no")], "rejected": [assistant("yes yes")]},
        {"chosen": [user("one"), assistant("yes no")], "rejected": [user("one"), assistant("yes yes")]},
        {
            "prompt": "one",
            "chosen": [user("one"), assistant("yes no")],
            "rejected": [user("one"), assistant("yes yes")],
        },
        {"messages": [user("one"), assistant("yes no")], "rejected_response": "yes yes"},
        {"messages": [user("one"), assistant("yes no")], "rejected_response": [assistant("yes yes")]},
        {"messages": [user("one"), assistant("yes no")], "rejected_messages": [user("one"), assistant("yes yes")]},
        {"query": "one", "response": "yes no", "rejected_response": "yes yes"},
        {
            "conversations": [{"from": "human", "value": "one"}],
            "chosen": {"from": "gpt", "value": "yes no"},
            "rejected": "yes yes",
        },
    ],
)
def test_every_pair_form_shares_the_prompt_and_scores_both_answers(model, load, row):
    (example,) = load([row], "pair").train
    assert texts(model(), example.group) == [PROMPT, "yes no<|im_end|>", "yes yes<|im_end|>"]
    assert all(branch.scored.all() for branch in example.group.branches)
    assert example.labels == [0.0]


def test_a_pair_scores_its_last_round_and_carries_its_margin(model, load):
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")], "rejected_response": "e"}
    data = load([row | {"margin": "0,5"}, row | {"rejected_response": "d"}, row | {"margin": "1,234"}], "pair")
    (example,) = data.train
    assert texts(model(), example.group)[1:] == ["d<|im_end|>", "e<|im_end|>"]
    assert example.labels == [0.5]
    assert "are the same" in data.notices[0] and "'1,234'" in data.notices[1]


def test_two_whole_texts_share_their_opening_words(model, load):
    (example,) = load([{"chosen": " one two three", "rejected": " one two there"}], "pair", "base").train
    assert texts(model("base"), example.group) == ["<s> one two", " three</s>", " there</s>"]


def test_verdicts(model, load):
    rows = [{"prompt": "one", "completion": "two", "label": label} for label in (True, 0, "FALSE", "1", 2, None)]
    data = load(rows, "verdict")
    assert [example.labels for example in data.train] == [[1.0], [0.0], [0.0], [1.0]]
    assert texts(model(), data.train[0].group) == [PROMPT, "two<|im_end|>"]
    assert data.dropped == 2


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "pos": ["p"], "neg": ["m", "n"]},
        {"query": "q", "pos": '["p"]', "neg": "['m', 'p', 'n']"},
        {"anchor": "q", "positive": "p", "negative_1": "m", "negative_2": "n"},
        {
            "messages": [user("q")],
            "positive_messages": [[user("p")]],
            "negative_messages": [[user("m")], [assistant("n")]],
        },
    ],
)
def test_every_retrieval_form(model, load, row):
    (example,) = load([row], "embedding").train
    assert texts(model(), example.group) == ["", "q", "p", "m", "n"]
    assert not any(branch.scored.any() for branch in example.group.branches)
    assert example.labels == []


def test_topping_up_negatives_never_draws_the_positive(model, load):
    data = load([{"query": "q", "pos": "p", "neg": ["p", "n"]}], "embedding", infonce_hard_negatives=3)
    assert texts(model(), data.train[0].group) == ["", "q", "p", "n", "n", "n"]


def test_a_list_printed_by_numpy_is_not_joined_into_one_document(load):
    with pytest.raises(ConfigError, match="list without commas"):
        load([{"query": "q", "pos": "p", "neg": "['m' 'n']"}], "embedding")


def test_embedding_tokens_are_those_of_sentence_transformers(model, load, tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import LlamaConfig, LlamaModel

    sentences = [" one two ", "Hello\nthere, what is it? " * 3]
    row = {"sentence1": sentences[0], "sentence2": sentences[1], "score": 0.25}
    (example,) = load([row], "embedding", "llama3", 12, truncation_strategy="right").train
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaModel(LlamaConfig(vocab_size=400, max_position_embeddings=12, **sizes)).save_pretrained(tmp_path / "m")
    model("llama3").tokenizer().save(tmp_path / "m", chat_template=False)
    theirs = SentenceTransformer(str(tmp_path / "m"), device="cpu", local_files_only=True)
    expected = [theirs.preprocess([text])["input_ids"][0].tolist() for text in sentences]
    assert [branch.tokens.tolist() for branch in example.group.branches] == expected
    assert example.labels == [0.25]


RANKED = {"instruction": "i", "query": "q", "pos": ["one", "two"], "neg": ["three", "three four", "no"]}


def test_reranker_text_and_labels(model, load):
    data = load([RANKED, {"query": "q", "document": "d", "label": 0}], "reranker", "base", max_negative_samples=2)
    prefix = "<s><Instruct>: i\n<Query>: q\n<Document>:"
    assert texts(model("base"), data.train[0].group) == [prefix, " one", " three", " three four"]
    assert [example.labels for example in data.train] == [[1.0, 0.0, 0.0], [0.0]]
    assert len(data.train[1].group.branches[0].tokens) == 1
    assert "max_positive_samples" in data.notices[0] and "max_negative_samples" in data.notices[1]


def test_a_generative_reranker_ends_with_the_generation_prompt_even_when_cut(model, load):
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    group = load([RANKED], "generative_reranker", "qwen3").train[0].group
    prefix, *documents = texts(model("qwen3"), group)
    assert prefix.endswith('"yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: i\n<Query>: q\n<Document>:')
    assert documents == [f" {text}{ending}" for text in ("one", "three", "three four", "no")]
    limit = len(group.prefix) + len(group.branches[0].tokens)
    cut = load([RANKED], "generative_reranker", "qwen3", limit, truncation_strategy="right").train[0].group
    assert texts(model("qwen3"), cut)[1:] == [f" {text}{ending}" for text in ("one", "three", "three", "no")]


LONG = {"prompt": " one" * 100, "completion": " two three"}


@pytest.mark.parametrize("strategy", ["delete", "right"])
def test_a_row_that_would_lose_its_answer_is_dropped_and_none_left_is_an_error(load, strategy):
    keys = {"family": "base", "max_length": 32, "truncation_strategy": strategy}
    data = load([LONG, {"prompt": "a", "completion": "b"}], **keys)
    assert len(data.train) == 1
    assert "max_length 32" in data.notices[0] and "rows.jsonl:1 (104 tokens)" in data.notices[0]
    with pytest.raises(ConfigError, match="no usable row"):
        load([LONG], **keys)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("chat", ["", "<s> one two three</s>"]),
        ("prompt", ["<s> one one one one"]),
        ("pair", ["<s> one", " two three</s>", " no</s>"]),
    ],
)
def test_cutting_on_the_left_keeps_bos_and_is_reported(model, load, kind, expected):
    data = load([LONG | {"rejected": " no"}], kind, "base", 5, truncation_strategy="left")
    assert texts(model("base"), data.train[0].group) == expected
    assert "cut on the left" in data.notices[0]
