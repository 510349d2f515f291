"""What a user wrote reaches the model, or a notice says that it did not."""

import json
import random

import pytest

from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data import windows
from suite.data.check import check_sources
from suite.data.messages import turn

ROUNDS = [turn("user", "what"), turn("assistant", "one"), turn("user", "is it"), turn("assistant", "two")]
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture
def seen(model, load):
    """A row's whole text, its trained runs, and the notices."""

    def seen(row, **keys):
        data = load([row], **keys)
        (branch,) = data.train[0].group.branches
        return model().text(branch.tokens), model().trained(branch), " ".join(data.notices)

    return seen


@pytest.fixture
def own(tmp_path):
    def own(turn_text):
        path = tmp_path / "own.jinja"
        path.write_text("{% for m in messages %}" + turn_text + "{% endfor %}" + PROMPT)
        return {"chat_template": str(path)}

    return own


def test_a_system_prompt_that_only_a_last_user_turn_shows_is_kept(seen, own):
    system = "messages[0].content + ' ' if loop.last and m.role == 'user'"
    keys = own(
        "{% if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ " + system + " }}{{ m.content }}<|im_end|>{% endif %}"
    )
    text, trained, notices = seen({"system": "yes", "messages": ROUNDS}, **keys)
    assert "user\nyes is it<|im_end|>" in text
    assert (trained, notices) == (["one<|im_end|>", "two<|im_end|>"], "")


@pytest.mark.parametrize(
    ("ending", "trained"),
    [
        ("{{ '<|im_end|>' if loop.last else '<|endoftext|>' }}", ["one<|endoftext|>", "two<|im_end|>"]),
        ("", ["one<|im_start|>", "two<|im_start|>"]),
    ],
)
def test_an_answer_ends_at_the_token_that_follows_it(seen, own, ending, trained):
    assert seen({"messages": ROUNDS}, **own("<|im_start|>{{ m.role }}\n{{ m.content }}" + ending))[1:] == (trained, "")


def test_an_answer_that_runs_into_the_users_turn_is_refused(seen, own):
    with pytest.raises(ConfigError, match="no stop token"):
        seen({"messages": ROUNDS}, **own("{{ m.role }}: {{ m.content }}{{ eos_token if loop.last }}"))


@pytest.mark.parametrize(
    ("content", "lost"),
    [("m.content if m.role != 'system'", "system prompt"), ("m.content.replace('is it', 'is')", "user's turn")],
)
def test_any_loss_is_found_in_the_rendered_text(seen, own, load, content, lost):
    keys = own("<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>")
    row = {"system": "one", "messages": ROUNDS}  # the same word is in an answer
    assert f"leaves out all or part of its {lost}" in seen(row, **keys)[2]
    assert lost in load([row], "prompt", **keys).notices[0]


@pytest.mark.parametrize(
    "answer",
    [
        {"response": "two", "reasoning_content": "hm"},
        {"response": [turn("assistant", [{"type": "thinking", "thinking": "hm"}, {"type": "text", "value": "two"}])]},
        {"response": [turn("assistant", [{"type": "reasoning", "text": "hm"}, "two"])]},
    ],
)
def test_reasoning_in_a_column_or_a_block_is_trained(seen, answer):
    _, trained, notices = seen({"query": "what"} | answer)
    assert trained == ["<think>\nhm\n</think>\n\ntwo<|im_end|>"]
    assert "no place for reasoning" in notices


@pytest.mark.parametrize("mask", [{"step_loss_mask": 0}, {"loss_mask": 0}, {"train": False}, {"masked": True}])
def test_other_tools_masks_are_honoured(seen, mask):
    row = {"messages": [ROUNDS[0], ROUNDS[1] | mask, *ROUNDS[2:]]}
    assert seen(row)[1:] == (["two<|im_end|>"], "")
    assert "one" not in "".join(seen(row, loss_scale="all")[1])


@pytest.mark.parametrize("kind", ["chat", "prompt"])
@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"prompt": "<|im_start|>user\nwhat<|im_end|>\n<|im_start|>assistant\n"}, "`chat_template: none`"),
        ({"prompt": "[INST] what [/INST]"}, "`chat_template: none`"),
        ({"question": "what", "choices": ["yes", "no"]}, "columns ['choices']"),
        ({"question": "what", "option_a": "yes", "B": 4}, "columns ['B', 'option_a']"),
        ({"question": "what", "cases": [{"input": "yes"}]}, "columns ['cases']"),
        ({"prompt": "what", "context": "yes"}, "columns ['context']"),
        ({"messages": [turn("user", "what") | {"attachment": "yes"}]}, "keys ['attachment']"),
        ({"messages": [turn("user", "what") | {"name": "yes"}]}, "speaker's name"),
        ({"system": "yes", "messages": [turn("system", "no"), turn("user", "what")]}, "`system` column"),
    ],
)
def test_text_that_the_model_does_not_get_as_meant_is_counted(load, kind, row, notice):
    (line,) = load([row | {"answer": "two"}] * 3, kind).notices
    assert line.startswith("Kept 3 rows") and notice in line


def test_a_clean_file_gets_no_notice(load):
    labels = {"id": "a-1", "source": "web", "Category": "sums", "score": 0.5, "empty": [], "choices": ["yes", "no"]}
    messages = [turn("user", "yes or no?") | {"id": "m1"}, turn("assistant", "no") | {"refusal": None}]
    assert load([{"messages": messages, "prompt": "yes or no?", **labels}]).notices == []
    assert load([{"question": "what", "answer": "two", "tests": "assert f()"}], "prompt").notices == []


def test_a_whole_chat_that_replaces_the_rows_prompt_is_counted(load):
    row = {"prompt": "other", "chosen": ROUNDS[:2], "rejected": [ROUNDS[0], ROUNDS[3]]}
    assert "its prompt is not read" in load([row], "pair").notices[0]


def test_columns_takes_dotted_paths_and_adds_or_drops_a_column(seen):
    row = {"instruction": "what", "cases": [{"input": "one", "output": "two"}]}
    with pytest.raises(ConfigError, match="cases.input"):
        seen(row)
    columns = {"cases.input": "input", "cases.0.output": "output"}
    text, trained, notices = seen(row, columns=columns)
    assert "what\none<|im_end|>" in text and (trained, notices) == (["two<|im_end|>"], "")
    assert seen(row | {"cases": json.dumps(row["cases"])}, columns=columns)[1] == trained
    more = row | {"cases": [*row["cases"], {"output": "three"}]}
    assert "['cases']" in seen(more, columns=columns)[2]

    row = {"question": "what", "choices": ["yes", "no"], "answer": "no", "remark": "three"}
    text, _, notices = seen(row, columns={"choices": "context", "remark": "_"})
    assert "what\nyes\nno<|im_end|>" in text and not notices


def test_a_folder_with_several_training_splits_asks_which(load, write, tmp_path):
    for name in ("train_chat-00000-of-00002", "train_chat-00001-of-00002", "train_pairs", "test"):
        write([{"text": name}], f"set/{name}.jsonl")
    with pytest.raises(ConfigError, match="train_chat, train_pairs.*set::train_chat"):
        load(f"{tmp_path}/set", "text")
    assert len(load(f"{tmp_path}/set::train_chat", "text").train) == 2
    assert len(load(f"{tmp_path}/set/train_*", "text").train) == 3
    with pytest.raises(ConfigError, match="no split train, only"):
        load(f"{tmp_path}/set::train", "text")
    for name in ("train_1", "train_2", "train/part-3", "train/other"):
        write([{"text": name}], f"shards/{name}.jsonl")
    assert len(load(f"{tmp_path}/shards", "text").train) == 4


@pytest.mark.parametrize("cell", ["Question | Answer", "input;output", "query\tresponse"])
def test_a_row_of_a_one_column_table_is_never_its_header(load, write, cell):
    data = load(write(f"prompt\none\n{cell}\ntwo\n", "a.csv"), "prompt")
    assert ([example.prompt for example in data.train], data.notices) == (["one", cell, "two"], [])


@pytest.mark.parametrize("family", ["smollm2", "mistral"])
def test_a_long_text_is_tokenised_in_windows_to_the_same_tokens(model, monkeypatch, family):
    monkeypatch.setattr(windows, "WINDOW", 3000)
    parts = [" one", "two", "\n\n", "  ", "🙂", "é", "<b>", "</s>", "e" * 700]
    text = "".join(random.Random(0).choices(parts, [50] * 8 + [1], k=9000))
    tokenizer, sizes = model(family).tokenizer(), []
    whole = tokenizer.encode(text)
    ids, starts, ends = windows.encode_in_windows(lambda part: sizes.append(len(part)) or tokenizer.encode(part), text)
    assert (ids.tolist(), list(zip(starts, ends, strict=True))) == (whole.ids, whole.offsets)
    assert max(sizes) == 3000 and len(sizes) > 10


def test_a_billion_repeats_are_refused_before_they_fill_the_memory(load, write):
    spec = write([{"query": "one", "response": "two"}]) + "#999999999"
    with pytest.raises(ConfigError, match="num_train_epochs"):
        check_sources(DataSettings(dataset=spec), "chat")
    with pytest.raises(ConfigError, match="num_train_epochs"):
        load(spec)
