"""What is trained for each first-class family, against the text that the family's models write."""

import pytest

from suite.data.messages import turn

END = "<｜end▁of▁sentence｜>"
THINK = "<think>\nhm\n</think>\n\n"
HERMES = '<tool_call>\n{"name": "echo", "arguments": {"text": "7", "times": 2}}\n</tool_call>'
JSON = '{"text": "7", "times": 2}'
RESPONSE = "<tool_response>\n77\n</tool_response>"
CHATML_REPLY = f"\n<|im_start|>user\n{RESPONSE}<|im_end|>\n<|im_start|>assistant\n"
DEEPSEEK_CALL = f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>{END}"
DEEPSEEK_OUTPUT = "<｜tool▁output▁begin｜>77<｜tool▁output▁end｜>"

# An earlier answer "one", and a last answer "two" with the reasoning "hm".
ANSWERS = {
    "qwen3_5_think": ["one<|im_end|>", "hm\n</think>\n\ntwo<|im_end|>"],
    "qwen3_thinking_2507": ["one<|im_end|>", "hm\n</think>\n\ntwo<|im_end|>"],  # also Qwen3-Next's
    "qwen3_instruct_2507": ["one<|im_end|>", f"{THINK}two<|im_end|>"],
    "deepseekv3": [f"one{END}", f"hm\n</think>\n\ntwo{END}"],
    "deepseekv3_v2": [f"one{END}", f"{THINK}two{END}"],
    "deepseek_r1_distill": [f"one{END}", f"hm\n</think>\n\ntwo{END}"],
    "glm4moe": ["\n<think></think>\none<|user|>", "\n<think>hm</think>\ntwo<|user|>"],
    "gptoss": [
        "<|channel|>final<|message|>one<|end|>",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>two<|return|>",
    ],
    "gemma3": ["one<end_of_turn>", f"{THINK}two<end_of_turn>"],
    "olmo2": ["one<|endoftext|>", f"{THINK}two<|endoftext|>"],
    "olmo3_instruct": ["one<|im_end|>", f"{THINK}two<|endoftext|>"],
    "olmo3_think": ["one<|im_end|>", "\nhm\n</think>\n\ntwo<|endoftext|>"],
    "smollm3": ["one<|im_end|>", f"{THINK}two<|im_end|>"],
    "phi3": ["one<|end|>", f"{THINK}two<|end|>"],
}
# A turn that calls echo("7", 2), and what stands between it and the next turn if the result is 77.
CALLS = {
    "qwen3_5_think": (
        "\n</think>\n\n<tool_call>\n<function=echo>\n<parameter=text>\n7\n</parameter>\n"
        "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
        CHATML_REPLY + "<think>\n",
    ),
    "qwen3_instruct_2507": (f"{HERMES}<|im_end|>", CHATML_REPLY),
    "deepseekv3_v2": (
        DEEPSEEK_CALL.format(f"function<｜tool▁sep｜>echo\n```json\n{JSON}\n```"),
        f"<｜tool▁outputs▁begin｜>{DEEPSEEK_OUTPUT}<｜tool▁outputs▁end｜>",
    ),
    "deepseekv3_v5": (DEEPSEEK_CALL.format(f"echo<｜tool▁sep｜>{JSON}"), DEEPSEEK_OUTPUT),
    "glm4moe": (
        "\n<think></think>\n<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>7</arg_value>\n"
        "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        f"\n{RESPONSE}<|assistant|>",
    ),
    "gptoss": (
        f" to=functions.echo<|channel|>commentary json<|message|>{JSON}<|call|>",
        '<|start|>functions.echo to=assistant<|channel|>commentary<|message|>"77"<|end|><|start|>assistant',
    ),
    "gemma3": (f"{HERMES}<end_of_turn>", f"\n<start_of_turn>user\n{RESPONSE}<end_of_turn>\n<start_of_turn>model\n"),
    "olmo2": (f"{HERMES}<|endoftext|>", f"\n<|user|>\n{RESPONSE}\n<|assistant|>\n"),
    "olmo3_instruct": (
        '<function_calls>echo(text="7", times=2)</function_calls><|im_end|>',
        "\n<|im_start|>environment\n77<|im_end|>\n<|im_start|>assistant\n",
    ),
    "smollm3": (f"{HERMES}<|im_end|>", CHATML_REPLY),
    "phi3": (f"{HERMES}<|end|>", f"\n<|user|>\n{RESPONSE}<|end|>\n<|assistant|>\n"),
}
TOOLS = [{"name": "echo", "description": "Repeat.", "parameters": {"type": "object", "properties": {}}}]
CALLING = {"role": "assistant", "tool_calls": [{"name": "echo", "arguments": {"text": "7", "times": 2}}]}


@pytest.mark.parametrize("family", ANSWERS)
def test_answers_and_reasoning_in_any_form_are_trained_after_the_prompt_of_inference(model, load, family):
    before = [turn("system", "yes"), turn("user", "what"), turn("assistant", "one"), turn("user", "is it?")]
    forms = [turn("assistant", THINK + "two")]
    forms += [turn("assistant", "two") | {key: "hm"} for key in ("reasoning_content", "thinking", "reasoning")]
    data = load([{"messages": [*before, answer]} for answer in forms], family=family)
    prompt = model(family).hf.apply_chat_template(before, add_generation_prompt=True, tokenize=False)
    assert len(data.train) == 4 and not any("leaves out" in notice for notice in data.notices)
    for example in data.train:
        (branch,) = example.group.branches
        assert model(family).trained(branch) == ANSWERS[family]
        assert model(family).text(branch.tokens).startswith(prompt + ANSWERS[family][1])


@pytest.mark.parametrize("family", ANSWERS)
def test_sampling_stops_at_an_answers_end_and_rewards_see_think_tags(model, family):
    tokenizer = model(family).tokenizer()
    tokens = tokenizer.encode(ANSWERS[family][1]).ids
    assert [token in tokenizer.stop_tokens for token in tokens] == [False] * (len(tokens) - 1) + [True]
    assert "".join(tokenizer.decode([tokens])[0].split()).removeprefix("<think>") == "hm</think>two"


@pytest.mark.parametrize("family", CALLS)
def test_a_call_is_trained_through_its_own_end_and_its_result_is_not(model, load, family):
    messages = [turn("user", "what"), CALLING, turn("tool", "77"), turn("assistant", "two")]
    data = load([{"messages": messages, "tools": TOOLS}], family=family)
    (branch,) = data.train[0].group.branches
    call, answer = model(family).trained(branch)
    assert call == CALLS[family][0] and "two" in answer and "77" not in answer
    assert "Repeat." in model(family).text(branch.tokens)
    assert not any("leaves out" in notice for notice in data.notices)


def test_glm_ends_a_last_call_with_the_results_token_and_gives_a_reward_model_the_templates_text(model, load):
    (branch,) = load([{"messages": [turn("user", "what"), CALLING]}], family="glm4moe").train[0].group.branches
    assert model("glm4moe").trained(branch)[0].endswith("<|observation|>")
    group = load([{"prompt": "what", "chosen": "one", "rejected": "two"}], "reward_pair", "glm4moe").train[0].group
    assert model("glm4moe").text(group.branches[0].tokens).endswith("one")


def test_a_pairs_reasoning_is_trained_where_the_template_would_cut_it(model, load):
    row = {"prompt": "what", "chosen": "<think>yes</think>one", "rejected": "<think>no</think>one"}
    group = load([row], "pair", "deepseek_r1_distill").train[0].group
    text = model("deepseek_r1_distill").text
    assert text(group.prefix).endswith("what<｜Assistant｜><think>\n")
    assert [text(branch.tokens) for branch in group.branches] == [f"yes</think>one{END}", f"no</think>one{END}"]


def test_a_mode_that_forbids_reasoning_is_named_and_can_be_switched(model, load):
    rows = [{"query": "what", "response": THINK + "two"}]
    assert "chat_template_kwargs" in load(rows, family="deepseekv3_v5").notices[0]
    data = load(rows, family="deepseekv3_v5", chat_template_kwargs={"thinking": True})
    assert model("deepseekv3_v5").trained(data.train[0].group.branches[0]) == [f"\nhm\n</think>\n\ntwo{END}"]
    quiet = load([{"system": "yes /no_think", "query": "what", "response": "two"}], family="smollm3")
    assert model("smollm3").trained(quiet.train[0].group.branches[0]) == ["two<|im_end|>"]
    assert not data.notices and not quiet.notices
