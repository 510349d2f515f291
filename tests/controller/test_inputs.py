"""Rows and models that do not suit the recipe are refused or dropped before anything starts."""

import json
import shutil

import pytest

from suite.common.errors import ConfigError
from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from tests.support.harness import write_config

PAIR = {"query": "q", "document": "d"}
LIST = PAIR | {"negatives": ["n"]}


@pytest.fixture
def read(tmp_path, tiny_model):
    def read(rows, **settings):
        (tmp_path / "mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        path = write_config(tmp_path, tiny_model(), dataset=tmp_path / "mine.jsonl", **settings)
        return read_inputs(load_checked(path, ())[0]).data

    return read


@pytest.mark.parametrize(
    ("recipe", "loss", "good", "bad", "reason"),
    [
        ("embedding", "infonce", PAIR | {"label": 1}, PAIR | {"label": 0}, "no positive"),
        ("embedding", "contrastive", PAIR | {"label": 0}, PAIR | {"score": 4.5}, "from 0 to 1"),
        ("embedding", "cosine_similarity", PAIR | {"label": -1}, PAIR, "from -1 to 1"),
        ("reranker", "listwise_reranker", LIST, PAIR | {"label": 1}, "a positive and a negative"),
        (
            "sft",
            None,
            {"query": "q", "response": "r"},
            {"query": "q", "response": "r", "images": ["a.png"]},
            "no vision tower",
        ),
    ],
)
def test_a_row_that_does_not_suit_the_loss_is_dropped(read, recipe, loss, good, bad, reason):
    data = read([good, bad], recipe=recipe, loss_type=loss)
    assert len(data.train) == data.dropped == 1
    assert reason in data.notices[0] and "mine.jsonl:2" in data.notices[0]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([PAIR], dict(recipe="reranker"), "same relevance"),
        ([LIST], dict(recipe="generative_reranker", max_length=999), "`generative_reranker_positive_token: yes`"),
        ([{"prompt": "q", "gold": 1}], dict(recipe="grpo", reward_funcs="accuracy"), "columns are .'gold'."),
    ],
)
def test_what_could_not_learn_is_refused(read, rows, settings, message):
    with pytest.raises(ConfigError, match=message):
        read(rows, **settings)


def test_a_reward_model_is_no_teacher(read, tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model(), tmp_path / "classifier")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": ["LlamaForSequenceClassification"]}))
    with pytest.raises(ConfigError, match="name it in `reward_model`"):
        read([{"prompt": "q"}], recipe="grpo", teacher={"model": folder})
