"""Generated chats through every template that TRL ships. Each piece of text is a word of its own, to search for."""

import itertools
import random
import re

import pytest

from suite.config.data import DataSettings
from suite.data.examples import ExampleMaker
from suite.data.row_notices import RowError
from suite.data.tokenizer import Tokenizer
from tests.data.conftest import TEMPLATES, Model, markup

CHATS = 12
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
TOOLS = [{"name": "lookup", "description": "Find.", "parameters": {"type": "object", "properties": {}}}]
# By a word's first letter: what a notice of its loss says.
NOTICES = {"S": "system prompt", "U": "user's turn", "T": "tool result", "A": "answer", "R": "reasoning", "C": "call"}


def generated_row(rng):
    numbers = itertools.count()

    def text(kind):
        words = [f"{kind}{next(numbers)}q" for _ in range(rng.randint(1, 2))]
        return rng.choice(["", " ", "\n"]) + rng.choice([" ", "\n\n", ' "é" ', " user\n"]).join(words)

    def answer(content):
        message, form = {"role": "assistant", "content": content}, rng.randrange(6)
        if form == 0:
            message["content"] = f"<think>\n{text('R')}\n</think>\n\n{content}"
        elif form < 3:
            message[("reasoning_content", "thinking")[form - 1]] = text("R")
        return message

    messages = [{"role": "system", "content": text("S")}] if rng.random() < 0.4 else []
    uses_tools = rng.random() < 0.5
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text("U")})
        for _ in range(rng.randint(0, 2) * uses_tools):
            ids = [f"call{next(numbers):05}" for _ in range(rng.choice([1, 1, 2]))]
            calls = [{"id": each, "name": "lookup", "arguments": {"key": text("C")}} for each in ids]
            messages.append(answer(rng.choice(["", "", text("A")])) | {"tool_calls": calls})
            messages += [{"role": "tool", "name": "lookup", "tool_call_id": each, "content": text("T")} for each in ids]
        messages.append(answer(text("A")))
    return {"messages": messages, "tools": TOOLS if uses_tools else None}


def words(value):
    return set(re.findall(r"[SUTARC]\d+q", str(value)))


@pytest.fixture(scope="module")
def polyglot(tmp_path_factory):
    """A tokenizer with all the templates' tokens. It declares none of them a stop, so each must be found."""
    model = Model("base", tmp_path_factory.mktemp("polyglot"))
    model.hf.add_tokens(markup("".join(path.read_text() for path in TEMPLATES.glob("*.jinja"))), special_tokens=True)
    model.hf.save_pretrained(model.folder)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * ("training" in name)) for name in NAMES]
)
def test_no_text_is_lost_in_silence_and_only_answers_are_trained(polyglot, name):
    settings = DataSettings(dataset="unused.jsonl", chat_template=str(TEMPLATES / f"{name}.jinja"))
    tokenizer = Tokenizer(polyglot.folder, settings, False)
    chats, prompts = (ExampleMaker(settings, kind, tokenizer, 2**16) for kind in ("chat", "prompt"))
    plain = {"query": "U0q", "response": "A1q", "history": [["U2q", "A3q"]]}
    assert chats(plain)[1] == []
    rng = random.Random(name)
    for row in [plain, *(generated_row(rng) for _ in range(CHATS))]:
        try:
            (example,), notes = chats(row)
        except RowError as error:
            # Such a row is dropped and counted. Some templates cannot write a call that follows another's result.
            assert "rejects it" in error.reason or ("cannot be found" in error.reason and calls_again(row)), row
            continue
        (branch,) = example.group.branches
        lost = words(row) - words(polyglot.text(branch.tokens))
        trained = words(polyglot.trained(branch))
        assert_noticed(lost, notes)
        assert not {word for word in trained if word[0] in "SUT"}, row
        untrained = {word for word in words(row) - lost - trained if word[0] in "ARC"}
        assert not untrained or any("not trained" in note for note in notes), row
    if "messages" in row:
        asked = row | {"messages": row["messages"][:-1]}
        try:
            (example,), notes = prompts(asked)
        except RowError:
            return
        assert_noticed(words(asked) - words(polyglot.text(example.group.prefix)), notes)


def calls_again(row):
    return any(one["role"] == "tool" and "tool_calls" in other for one, other in itertools.pairwise(row["messages"]))


def assert_noticed(lost, notes):
    """And no loss is claimed that did not happen."""
    claims = [note for note in notes if "leaves out" in note]
    assert bool(lost) == bool(claims), (lost, notes)
    for word in lost:
        assert any(NOTICES[word[0]] in claim for claim in claims), (word, notes)
