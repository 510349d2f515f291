"""Tiny tokenizers that carry real chat templates, and a way to load rows through them."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from suite.config.data import DataSettings
from suite.data.dataset import load_data
from suite.data.tokenizer import Tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CORPUS = ["system user assistant\n\n\n one two three four yes no Hello there, what is it? <b>bold</b>"]


EOS = {
    "deepseek": "<｜end▁of▁sentence｜>",
    "gptoss": "<|return|>",
    **dict.fromkeys(["glm", "olmo", "phi"], "<|endoftext|>"),
}


def template_path(family):
    """TRL has no template of OLMo 2 or SmolLM3. Ours have their turns and switches."""
    own = Path(__file__).parent / "templates" / f"{family}.jinja"
    return own if own.exists() else TEMPLATES / f"{family}.jinja"


def markup(template):
    """What a real tokenizer for this template would have as special tokens."""
    tags = r"</?(?:think|tool_call|assistant)>|<(?:start|end)_of_\w+>|</s>|\[/?[A-Z_]{4,}\]"
    return sorted(set(re.findall(rf"<[|｜][\w▁]+[|｜]?>|<\w+\|>|{tags}", template)))


def special_tokens(family):
    """BOS, EOS and the others."""
    if family.startswith("llama"):
        return "<|begin_of_text|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]
    if family.startswith(("mistral", "base")):
        return "<s>", "</s>", []
    if family in ("gemma", "gemma3"):
        return "<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"]
    if eos := next((token for start, token in EOS.items() if family.startswith(start)), None):
        return None, eos, markup(template_path(family).read_text())
    return None, "<|im_end|>", ["<|im_start|>", "<|endoftext|>"]


def build_tokenizer(family):
    """Byte-level BPE, or SentencePiece's style for Mistral. The pad token is the stop token."""
    bos, eos, others = special_tokens(family)
    backend = Backend(models.BPE())
    if family.startswith("mistral"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), "\n", "é", "🙂"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = [token for token in (bos, eos, *others) if token]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos)
    if not family.startswith("base"):
        tokenizer.chat_template = template_path(family).read_text()
    return tokenizer


class Model:
    def __init__(self, family, folder):
        self.folder, self.hf = folder, build_tokenizer(family)
        self.hf.save_pretrained(folder)
        training = TEMPLATES / f"{family}_training.jinja"
        self.trl_template = training.read_text() if training.exists() else None
        self._tokenizers = {}

    def tokenizer(self, **keys):
        settings = DataSettings(dataset="unused.jsonl", **keys)
        key = (settings.chat_template, str(settings.chat_template_kwargs))
        if key not in self._tokenizers:
            self._tokenizers[key] = Tokenizer(self.folder, settings, False)
        return self._tokenizers[key]

    def text(self, tokens):
        return self.hf.decode(list(tokens))

    def trained(self, branch):
        """The text of each run of scored tokens."""
        runs = itertools.groupby(zip(branch.tokens, branch.scored, strict=True), key=lambda pair: pair[1])
        return [self.text(token for token, _ in run) for scored, run in runs if scored]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    built = {}

    def get(family="smollm2"):
        if family not in built:
            built[family] = Model(family, tmp_path_factory.mktemp(family))
        return built[family]

    return get


@pytest.fixture(autouse=True)
def token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HETSUITE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def write(tmp_path):
    """Rows become JSON Lines; text and bytes are written as they are."""

    def write(content, name="rows.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def load(model, write):
    def load(rows, kind="chat", family="smollm2", max_length=4096, seed=0, **keys):
        settings = DataSettings(dataset=write(rows) if isinstance(rows, list) else rows, **keys)
        return load_data(settings, kind, model(family).tokenizer(**keys), max_length=max_length, seed=seed)

    return load
