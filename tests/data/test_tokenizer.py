import json
import shutil

import pytest
from transformers import AutoTokenizer

from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data.tokenizer import Tokenizer

SETTINGS = DataSettings(dataset="unused.jsonl")


def test_stop_tokens_come_from_tokenizer_generation_config_and_template(model, tmp_path):
    folder = shutil.copytree(model("gemma").folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 1, 10**6]}))
    tokenizer = Tokenizer(folder, SETTINGS, False)
    assert tokenizer.stop_tokens == (tokenizer.token_id("<eos>"), 7, tokenizer.token_id("<end_of_turn>"))


def test_decoding_skips_special_tokens_and_padded_ids(model):
    tokenizer = model().tokenizer()
    tokens = [tokenizer.token_id(" yes"), tokenizer.size, *tokenizer.stop_tokens, tokenizer.size + 9]
    assert tokenizer.decode([tokens, []]) == [" yes", ""]
    assert tokenizer.size == len(model().hf)
    with pytest.raises(ConfigError, match="' yes no' is 2 tokens"):
        tokenizer.token_id(" yes no")


def test_the_saved_tokenizer_has_the_template_that_was_used(model, load, write, tmp_path):
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    keys = {"chat_template": write(template, "own.jinja")}
    (branch,) = load([{"query": "one", "response": "two"}], **keys).train[0].group.branches
    assert model().text(branch.tokens) == "one<|im_end|>two<|im_end|>"
    assert model().trained(branch) == ["two<|im_end|>"]
    tokenizer = model().tokenizer(**keys)
    tokenizer.save(tmp_path / "without", chat_template=False)
    tokenizer.save(tmp_path / "with")
    assert AutoTokenizer.from_pretrained(tmp_path / "without").chat_template is None
    assert AutoTokenizer.from_pretrained(tmp_path / "with").chat_template == template


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% for %}", "Line 2 of the chat template"),
        ("{{ messages | map(attribute='content') | join }}", "no stop token"),
    ],
)
def test_an_unusable_template_is_refused(load, write, template, message):
    with pytest.raises(ConfigError, match=message):
        load([{"query": "one", "response": "two"}], chat_template=write(template, "own.jinja"))


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_a_folder_without_a_tokenizer_is_refused(write, tmp_path, model_type):
    write(json.dumps({"model_type": model_type}), "model/config.json")
    with pytest.raises(ConfigError, match="tokenizer.json"):
        Tokenizer(tmp_path / "model", SETTINGS, False)
