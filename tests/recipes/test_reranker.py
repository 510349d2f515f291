"""Reranker losses equal sentence-transformers' cross-encoder losses, and their metrics scikit-learn's."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import losses
from sklearn.metrics import ndcg_score

from launchers.cli.export import export
from suite.client.models import Policy
from suite.losses.loss import Outputs
from suite.losses.ranking import RankingLoss, RankingTargets
from tests.recipes.cases import variant
from tests.support import harness, tiny
from tests.support.harness import layout
from tests.support.references import (
    LORA,
    SMALL,
    assert_scores,
    case,
    classifier,
    in_each_layout,
    train_and_compare,
    words,
    write,
)

word = words()
ROWS = [
    {
        "query": word(),
        "positives": [word() for _ in range(1 + (i % 4 == 2))],
        "negatives": [word() for _ in range((1, 5, 2)[i % 3])],
    }
    for i in range(8)
]
TOKENIZER = tiny.tokenizer()
YES, NO = "~", "n"  # on different tensor-parallel ranks
SETTINGS = {"system": "find", "max_positive_samples": 2, "global_batch_size": 4}
LISTWISE = {"loss_type": "listwise_reranker", "listwise_reranker_temperature": 0.7}
GENERATIVE = {"generative_reranker_positive_token": YES, "generative_reranker_negative_token": NO}
SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def text(query, document):
    return f"<Instruct>: find\n<Query>: {query}\n<Document>: {document}"


class Encoder(CrossEncoder):
    """A transformers model, with as much of a cross-encoder as the losses use."""

    num_labels, device = 1, "cpu"

    def __init__(self, model, generative):
        torch.nn.Module.__init__(self)
        self.network, self.generative = model, generative

    def preprocess(self, pairs, **_):
        texts = [text(*pair) for pair in pairs]
        if self.generative:
            chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": each}] for each in texts]
            texts = TOKENIZER.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        return dict(TOKENIZER(texts, padding=True, return_tensors="pt"))

    def __call__(self, batch):
        logits = self.network(**batch).logits
        if not self.generative:
            return {"scores": logits}
        last = logits[torch.arange(len(logits)), batch["attention_mask"].sum(1) - 1]
        yes, no = TOKENIZER.convert_tokens_to_ids([YES, NO])
        return {"scores": last[:, yes] - last[:, no]}


def reference(model, start, rows, config):
    settings = config.algorithm
    encoder = Encoder(model, settings.recipe == "generative_reranker")
    if settings.loss_type == "pointwise_reranker":
        kinds = {"positives": 1, "negatives": 0}
        queries, documents, labels = zip(
            *((row["query"], each, kinds[kind]) for row in rows for kind in kinds for each in row[kind]), strict=True
        )
        return losses.BinaryCrossEntropyLoss(encoder)([queries, documents], torch.tensor(labels))
    # ListNet's target is the softmax of the labels, which for these is all on the first document.
    loss = losses.ListNetLoss(encoder, lambda x: x / settings.listwise_reranker_temperature, mini_batch_size=-1)

    def alone(row):
        lists = [[positive, *row["negatives"]] for positive in row["positives"]]
        labels = torch.tensor([0] + [-math.inf] * len(row["negatives"]))
        return loss([[row["query"]] * len(lists), lists], [labels] * len(lists))

    return torch.stack([alone(row) for row in rows]).mean()


CASES = [
    *variant("pointwise"),
    *in_each_layout("listwise", **LISTWISE),
    case("lora-cp2", strict=True, **layout(cp=2), **LORA, **LISTWISE),
]


@pytest.mark.parametrize("settings", CASES)
def test_reranker_equals_sentence_transformers(tmp_path, tiny_model, settings):
    source = tiny_model(**SMALL)
    train_and_compare(tmp_path, source, ROWS, reference, classifier(source), recipe="reranker", **SETTINGS, **settings)


@pytest.mark.parametrize("settings", CASES)
def test_generative_reranker_equals_sentence_transformers(tmp_path, tiny_model, settings):
    source = tiny_model("qwen3", tie_word_embeddings="loss_type" in settings, **SMALL)
    settings = settings | SETTINGS | GENERATIVE
    train_and_compare(tmp_path, source, ROWS, reference, recipe="generative_reranker", **settings)


def ranked(*lists, listwise=True):
    """The loss and the mean metrics of lists, each given as its relevant scores and its irrelevant ones."""
    scores = torch.tensor([score for good, bad in lists for score in good + bad])
    relevant = torch.tensor([label for good, bad in lists for label in [1.0] * len(good) + [0.0] * len(bad)])
    group = torch.tensor([index for index, (good, bad) in enumerate(lists) for _ in good + bad])
    outputs = Outputs(scores, None, torch.ones_like(group), torch.arange(len(group)), group, len(lists))
    loss, sums = RankingLoss(listwise, 1.0, ())(outputs, RankingTargets(relevant))
    return loss.item(), {name: total.item() / count for name, (total, count) in sums.items()}


def test_a_lists_loss_does_not_depend_on_its_neighbours():
    short, long = ([0.5], [1.0]), ([-1.0], [0.0, 2.0, -3.0, 0.25, 1.0])
    apart = [-torch.tensor(good + bad).log_softmax(0)[0].item() for good, bad in (short, long)]
    assert [ranked(short)[0], ranked(long)[0]] == pytest.approx(apart)
    assert [ranked(short, long)[0], ranked(long, short)[0]] == pytest.approx([sum(apart)] * 2)


def test_mrr_and_ndcg_equal_scikit_learn():
    rng = np.random.default_rng(0)
    lists = [[rng.normal(size=rng.integers(1, most)).tolist() for most in (4, 7)] for _ in range(30)]
    metrics = ranked(*lists)[1]
    ndcg = [ndcg_score([[1] * len(good) + [0] * len(bad)], [good + bad]) for good, bad in lists]
    mrr = [1 / (1 + sum(score > max(good) for score in bad)) for good, bad in lists]
    assert metrics == pytest.approx({"mrr": np.mean(mrr), "ndcg": np.mean(ndcg)})


def test_a_tie_counts_against_the_relevant_document():
    assert ranked(([0.0], [0.0, 0.0]))[1] == pytest.approx({"mrr": 1 / 3, "ndcg": 1 / 2})


@pytest.mark.parametrize(("family", "lora"), [("qwen2", {}), ("qwen2", LORA), ("mixtral", {})])
def test_the_export_gives_the_trainers_scores_and_metrics(tmp_path, tiny_model, family, lora):
    source, file, scores = tiny_model(family, **SMALL), write(tmp_path / "rows.jsonl", ROWS[:3]), []
    step = Policy.train_step

    def head_spec(policy, groups, loss, targets):
        scores.append(np.concatenate(policy.read(groups, loss.head_spec)))
        return step(policy, groups, loss, targets)

    with mock.patch.object(Policy, "train_step", head_spec):
        trace = harness.train(
            tmp_path, source, recipe="reranker", dataset=file, val_dataset=file, lr=1e-3, **SETTINGS, **lora
        )

    lists = [[text(row["query"], each) for each in row["positives"] + row["negatives"]] for row in ROWS[:3]]
    texts, trained = [each for one in lists for each in one], scores[-1].flatten()
    assert_scores(trace.checkpoint, texts, trained, source if lora else None)
    assert_scores(export(trace.config.run.output_dir), texts, trained)
    parts = np.split(trained, np.cumsum([len(one) for one in lists])[:-1])
    ndcg = [
        ndcg_score([np.arange(len(part)) < len(row["positives"])], [part])
        for row, part in zip(ROWS[:3], parts, strict=True)
    ]
    assert trace.column("eval_ndcg")[-1] == pytest.approx(np.mean(ndcg))
