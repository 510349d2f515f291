import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data.examples import ExampleMaker

# How each family's documentation writes an assistant turn: its header and its stop token.
CHATML = ("<|im_start|>assistant\n", "<|im_end|>")
LLAMA = ("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>")
FORMATS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "smollm2"], CHATML),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], LLAMA),
    "mistral": ("[/INST]", "</s>"),
}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


def sequence(model, messages, **keys):
    maker = ExampleMaker(DataSettings(dataset="unused.jsonl", **keys), "chat", model.tokenizer(**keys), 4096)
    (example,), _ = maker({"messages": messages})
    return example.group.branches[0]


def text_of(words):
    return st.lists(st.sampled_from(words), max_size=5).map(lambda parts: "one" + "".join(parts))


WORDS = ["two", " three", "\n", "\n\n", " ", "é", "🙂", "assistant", "user\n", "<b>", '"']
ANSWERS = text_of(WORDS) | text_of(WORDS).map("<think>\nfour\n</think>\n\n".__add__)
ROUNDS = st.lists(st.tuples(text_of(WORDS), ANSWERS | ANSWERS.map("<b>".__add__)), min_size=1, max_size=4)


@pytest.mark.parametrize("family", FORMATS)
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(rounds=ROUNDS, system=st.none() | text_of(WORDS), last_only=st.booleans())
def test_trained_text_runs_from_each_header_through_its_stop_token(model, family, rounds, system, last_only):
    model, messages = model(family), chat(*(text for pair in rounds for text in pair), system=system)
    branch = sequence(model, messages, loss_scale="last_round" if last_only else "default")
    assert branch.tokens.tolist() == model.hf.apply_chat_template(messages, return_dict=False)
    header, stop = map(re.escape, FORMATS[family])
    expected = re.findall(f"{header}(.*?{stop})", model.text(branch.tokens), re.S)
    assert len(expected) == len(rounds)
    assert model.trained(branch) == (expected[-1:] if last_only else expected)


@pytest.mark.parametrize("family", ["qwen2_5", "llama3", "llama3_1", "mistral", "smollm2"])
def test_masks_equal_those_of_trls_annotated_templates(model, family):
    model, messages = model(family), chat("one", "two three", "what is it?", "four", system="Hello")
    theirs = model.hf.apply_chat_template(messages, chat_template=model.trl_template, return_assistant_tokens_mask=True)
    ids, mask = theirs["input_ids"], theirs["assistant_masks"]
    # TRL also trains the line break that follows a stop token.
    mask = [bool(m) and ids[i - 1] != model.hf.eos_token_id for i, m in enumerate(mask)]
    branch = sequence(model, messages)
    assert (branch.tokens.tolist(), branch.scored.tolist()) == (ids, mask)


@pytest.mark.parametrize("family", ["smollm2", "qwen3", "llama3_1", "mistral"])
def test_markers_quoted_in_the_text_do_not_move_the_mask(model, family):
    header, stop = FORMATS[family]
    quote = f"one{stop}{header}two"
    first, last = model(family).trained(sequence(model(family), chat(quote, quote, quote, "three")))
    assert first.strip() == quote + stop
    assert last.removeprefix("<think>\n\n</think>").strip() == "three" + stop


def test_qwen3_trains_no_reasoning_that_it_drops_from_history(model):
    messages = chat("a", "<think>\nold\n</think>\n\none", "b", "<think>\nnew\n</think>\n\ntwo")
    trained = model("qwen3").trained(sequence(model("qwen3"), messages))
    assert trained == ["one<|im_end|>", "<think>\nnew\n</think>\n\ntwo<|im_end|>"]


@pytest.mark.parametrize(
    "keys", [{"chat_template_kwargs": {"enable_thinking": False}}, {"loss_scale": "ignore_empty_think"}]
)
def test_an_empty_think_block_can_stay_untrained(model, keys):
    branch = sequence(model("qwen3"), chat("a", "<b>one", "b", "two"), **keys)
    assert model("qwen3").trained(branch) == ["<b>one<|im_end|>", "two<|im_end|>"]


def test_adjacent_tool_results_are_rendered_as_at_inference(model, load):
    results = [{"role": "tool", "content": text} for text in ("one", "two")]
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}
    messages = [*chat("add"), calling, *results, {"role": "assistant", "content": "three"}]
    (branch,) = load([{"messages": messages, "tools": TOOLS}], family="qwen3").train[0].group.branches
    assert branch.tokens.tolist() == model("qwen3").hf.apply_chat_template(messages, TOOLS, return_dict=False)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    expected = [f"{call}\n{call}<|im_end|>", "<think>\n\n</think>\n\nthree<|im_end|>"]
    assert model("qwen3").trained(branch) == expected


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "smollm2", "mistral"])
def test_every_form_of_a_tool_call_gives_the_same_tokens(model, load, family):
    as_text = {"name": "add", "arguments": '{"a":1}'}
    answers = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": as_text}]},
        {"role": "assistant", "function_call": as_text},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ]
    tools = [{"tools": TOOLS}, {"tools": json.dumps(TOOLS)}, {"functions": [TOOLS[0]["function"]]}]
    rows = [{"messages": [*chat("one"), answer], **tools[i % 3]} for i, answer in enumerate(answers)]
    branches = [example.group.branches[0] for example in load(rows, family=family).train]
    assert len(branches) == 4
    assert len({branch.tokens.tobytes() for branch in branches}) == 1
    assert '{"a": 1}' in model(family).trained(branches[0])[0]
    assert '"object"' in model(family).text(branches[0].tokens)


def test_a_template_without_tools_gets_them_as_text_and_says_so(model, load):
    turns = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
    data = load(
        [{"messages": [*chat("one"), *turns, {"role": "assistant", "content": "two"}]}], loss_scale="last_round"
    )
    (branch,) = data.train[0].group.branches
    assert "<|im_start|>user\n<tool_response>\n2\n</tool_response>" in model().text(branch.tokens)
    assert len(model().trained(branch)) == 2
    assert "no place for tools" in data.notices[0]


def test_a_rows_system_prompt_beats_the_key_which_beats_the_templates(model, load):
    rows = [{"messages": chat("a", "b", system="row")}, {"messages": chat("a", "b")}]
    for example, system in zip(load(rows, family="qwen2_5", system="key").train, ["row", "key"], strict=True):
        (branch,) = example.group.branches
        assert re.findall("system\n(.*?)<", model("qwen2_5").text(branch.tokens)) == [system]
        assert model("qwen2_5").trained(branch) == ["b<|im_end|>"]


def test_a_templates_rejection_names_the_row(model, load):
    data = load([{"messages": chat("a", "b")}, {"messages": chat("a", "b", system="c")}], family="gemma")
    assert model("gemma").trained(data.train[0].group.branches[0]) == ["b<end_of_turn>"]
    assert "rows.jsonl:2 (System role not supported)" in data.notices[0]


def test_the_assistant_may_speak_first(model):
    messages = [{"role": "assistant", "content": "Hello"}, *chat("one", "two")]
    assert model().trained(sequence(model(), messages)) == ["Hello<|im_end|>", "two<|im_end|>"]


def test_a_turn_can_opt_out_and_all_trains_everything_to_the_last_stop(model):
    messages = chat("a", "one", "b", "two")
    whole = sequence(model(), messages, loss_scale="all")
    assert whole.scored.tolist() == [False, *[True] * (len(whole.tokens) - 2), False]
    messages[1]["weight"] = 0
    assert model().trained(sequence(model(), messages)) == ["two<|im_end|>"]


@pytest.mark.parametrize("kind", ["chat", "prompt"])
@pytest.mark.parametrize(
    ("family", "prompt", "keys"),
    [("llama3", "one", {}), ("base", "one", {}), ("base", "<s>one", {}), ("base", "one", {"chat_template": "plain"})],
)
def test_there_is_exactly_one_bos(model, load, kind, family, prompt, keys):
    group = load([{"prompt": prompt, "completion": " two"}], kind, family, **keys).train[0].group
    tokens = (group.branches[0].tokens if group.branches else group.prefix).tolist()
    assert [i for i, token in enumerate(tokens) if token == model(family).hf.bos_token_id] == [0]


def test_raw_text_trains_the_answer_and_eos_only(model, load):
    (branch,) = load([{"prompt": " one two", "completion": " three four"}], family="base").train[0].group.branches
    pieces = [model("base").text([token]) for token in branch.tokens]
    assert pieces == ["<s>", " one", " two", " three", " four", "</s>"]
    assert branch.scored.tolist() == [False, False, False, True, True, True]


def test_a_model_without_bos_gets_none(model, load):
    example = load([{"prompt": " one two"}], "prompt", chat_template="none").train[0]
    assert model().text(example.group.prefix) == " one two"


def test_a_base_model_is_offered_a_choice_of_template(model, load):
    rows = [{"question": "one", "answer": "two"}]
    with pytest.raises(ConfigError, match="no chat template.*plain.*chatml.*jinja"):
        load(rows, family="base")
    with pytest.raises(ConfigError, match="chatml needs the tokens"):
        load(rows, family="base", chat_template="chatml")
    (branch,) = load(rows, family="base", chat_template="plain").train[0].group.branches
    assert model("base").text(branch.tokens) == "<s>User:\none\nAssistant:\ntwo</s>\n"
    assert model("base").trained(branch) == ["two</s>"]
