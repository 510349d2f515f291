"""Embedding losses equal sentence-transformers' loss classes, and its models give the trainer's vectors."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sklearn.metrics import label_ranking_average_precision_score, top_k_accuracy_score

from launchers.cli.export import export
from suite.batch.groups import Branch, Example, Group
from suite.client import evaluation
from suite.client.models import Policy
from suite.common.errors import ConfigError
from suite.losses.embedding import InfoNce
from tests.recipes.cases import variant
from tests.support import harness, parity, tiny
from tests.support.harness import layout
from tests.support.references import LORA, SMALL, case, in_each_layout, train_and_compare, words, write

word = words()
ROWS = [{"query": word(), "positives": [word()], "negatives": [word(), word()], "label": 1} for _ in range(16)]
LABELLED = [row | {"label": i % 3 % 2} for i, row in enumerate(ROWS)]
TOKENIZER = tiny.tokenizer()
MILD = {"infonce_temperature": 0.5}  # the tolerances are absolute, and suit gradients with a norm near 1


def texts(row):
    return [row["query"], *row["positives"], *row["negatives"]]


def embed(model, column):
    """Not normalised: the losses take the cosine themselves."""
    batch = TOKENIZER(list(column), padding=True, return_tensors="pt")
    hidden = model(**batch, output_hidden_states=True).hidden_states[-1]
    return hidden[torch.arange(len(column)), batch.attention_mask.sum(1) - 1]


def reference(model, start, rows, config):
    settings, labels = config.algorithm, torch.tensor([row["label"] for row in rows])
    columns = [embed(model, column) for column in zip(*map(texts, rows), strict=True)]
    if settings.loss_type == "cosine_similarity":
        return losses.CosineSimilarityLoss(None).compute_loss_from_embeddings(columns[:2], labels)
    if settings.loss_type == "contrastive":
        loss = losses.ContrastiveLoss(None, margin=settings.contrastive_margin)
        return loss.compute_loss_from_embeddings(columns[:2], labels)
    loss = losses.MultipleNegativesRankingLoss(None, scale=1 / settings.infonce_temperature)
    columns = columns[:2] if config.data.infonce_hard_negatives == 0 else columns
    parts = [slice(None)] if settings.infonce_use_batch else [slice(i, i + 1) for i in range(len(rows))]
    return torch.stack([loss.compute_loss_from_embeddings([c[part] for c in columns], None) for part in parts]).mean()


@pytest.mark.parametrize(
    "settings",
    [
        *in_each_layout("infonce", **MILD),
        *variant("cosine", loss_type="cosine_similarity"),
        *variant("contrastive", loss_type="contrastive", contrastive_margin=0.9),
        case("in-batch-only", infonce_hard_negatives=0, **MILD),
        case("hard-only", infonce_use_batch=False, **MILD),
        case("lora-cp2", strict=True, **layout(cp=2), **LORA, **MILD),
    ],
)
def test_embedding_equals_sentence_transformers(tmp_path, tiny_model, settings):
    source = tiny_model(**SMALL)
    model = None if "tuner_type" in settings else parity.load(source, transformers.AutoModel)
    rows = LABELLED if "loss_type" in settings else ROWS
    train_and_compare(tmp_path, source, rows, reference, model, recipe="embedding", **settings)


@pytest.mark.parametrize("settings", in_each_layout("infonce"))
def test_infonce_at_the_default_temperature(tmp_path, tiny_model, settings):
    """The gradient's norm is about 30 here, so its error is taken relative to that."""
    source, rows = tiny_model(**SMALL), write(tmp_path / "rows.jsonl", ROWS)
    trace = harness.train(tmp_path, source, recipe="embedding", dataset=rows, **settings)

    def of_step(model, start, trace, step):
        return reference(model, start, ROWS[8 * step - 8 : 8 * step], trace.config)

    errors, _ = parity.compare(trace, of_step, parity.load(source, transformers.AutoModel))
    assert errors["loss"] < 1e-5 and errors["relative gradient"] < 1e-5 and errors["weight"] < 1e-4, errors


def test_hard_negatives_are_topped_up_without_the_positive(tmp_path, tiny_model):
    source = tiny_model(**SMALL)
    rows = [row | {"negatives": [row["negatives"][0], *row["positives"]]} for row in ROWS]
    trace = harness.train(
        tmp_path, source, recipe="embedding", dataset=write(tmp_path / "rows.jsonl", rows), infonce_hard_negatives=3
    )
    wanted = [row | {"negatives": row["negatives"][:1] * 3} for row in rows[:8]]
    assert [[TOKENIZER.decode(b.tokens) for b in group.branches] for group in trace.steps[0][0]] == [
        texts(row) for row in wanted
    ]
    loss = reference(parity.load(source), None, wanted, trace.config).item()
    assert trace.column("loss")[0] == pytest.approx(loss, abs=1e-5)


def test_infonce_takes_lists_of_any_length_and_no_copy_of_the_positive_as_a_negative():
    # Two queries with the same positive; only the first has a hard negative.
    vectors = torch.tensor([[1, 0], [0.6, 0.8], [0, 1], [0.8, 0.6], [0.6, 0.8]])
    loss = InfoNce(0.5, in_batch=True)(vectors, torch.tensor([3, 2]), torch.tensor([0, 1, 2, 3, 1]))
    assert loss.item() == pytest.approx(np.log1p(np.exp((0 - 0.6) / 0.5)) + np.log1p(np.exp((0.6 - 0.96) / 0.5)))


def test_retrieval_ranks_by_hand():
    def example(numbers, label):
        return Example("", Group(np.zeros(0), [Branch(np.array([n]), np.array([False])) for n in numbers]), label)

    # The documents are 1, 2 (twice) and 3, which ties with 2. The last pair is marked as no match.
    vectors = np.array([[1.0], [0.9], [0.5], [1.0], [0.5], [0.5], [1.0], [0.9]])
    examples = [example([10, 1, 2], []), example([11, 2, 3], [1.0]), example([12, 1], [0.0])]
    assert evaluation.retrieval_ranks(vectors, examples).tolist() == [1, 3]


def test_a_pair_loss_needs_labels(tmp_path, tiny_model):
    rows = write(tmp_path / "rows.jsonl", [{"query": "a", "positives": ["b"]}])
    with pytest.raises(ConfigError, match=r"`contrastive` needs a `label`.*rows.jsonl:1"):
        harness.train(tmp_path, tiny_model(**SMALL), recipe="embedding", dataset=rows, loss_type="contrastive")


@pytest.mark.parametrize(("family", "lora"), [("llama", {}), ("mistral", LORA)], ids=["full", "lora"])
def test_the_export_gives_the_trainers_vectors_and_metrics(tmp_path, tiny_model, family, lora):
    rows = [{key: value for key, value in row.items() if key != "label"} for row in ROWS[:11]]
    file = write(tmp_path / "rows.jsonl", rows)
    with mock.patch.object(evaluation, "retrieval_ranks", wraps=evaluation.retrieval_ranks) as ranks:
        trace = harness.train(
            tmp_path, tiny_model(family, **SMALL), recipe="embedding", dataset=file, val_dataset=file,
            lr=1e-3, system="find: ", **lora,
        )  # fmt: skip
    trained = ranks.call_args.args[0].reshape(11, 4, -1)

    saved = trace.checkpoint.with_name("checkpoint-2-merged") if lora else trace.checkpoint
    for folder in (saved, export(trace.config.run.output_dir)):
        model = SentenceTransformer(str(folder), device="cpu")
        queries = model.encode([row["query"] for row in rows], prompt="find: ")
        documents = model.encode([text for row in rows for text in texts(row)[1:]])
        np.testing.assert_allclose(queries, trained[:, 0], atol=1e-5)
        np.testing.assert_allclose(documents, trained[:, 1:].reshape(33, -1), atol=1e-5)

    scores, positives = queries @ documents.T, np.arange(11) * 3
    # With one relevant document, this precision is the reciprocal rank.
    mrr = label_ranking_average_precision_score(np.eye(33)[positives], scores)
    assert 0 < mrr < 1 and trace.column("eval_mrr")[-1] == pytest.approx(mrr)
    for k in (1, 5, 10):
        recall = top_k_accuracy_score(positives, scores, k=k, labels=np.arange(33))
        assert trace.column(f"eval_recall@{k}")[-1] == pytest.approx(recall)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, pytest.param(layout(tp=2, pp=2), marks=pytest.mark.thorough)])
def test_infonce_differentiates_the_embeddings_that_dropout_gave(tmp_path, tiny_model, settings):
    """The replayed pass's loss is the sum of its vectors times the gradients, so it tells which vectors it had."""
    train_step, embeddings, products, vectors = Policy.train_step, Policy.embeddings, [], []

    def noting_vectors(policy, groups):
        vectors.append(embeddings(policy, groups))
        return vectors[-1]

    def noting_products(policy, groups, loss, targets):
        plain = embeddings(policy._measuring(), groups)
        metrics = train_step(policy, groups, loss, targets)
        gradient = targets.gradient[:, 0]
        products.append([metrics["loss"].total, (vectors[-1] * gradient).sum(), (plain * gradient).sum()])
        return metrics

    settings = settings | LORA | dict(lora_dropout=0.5, max_tokens_per_inference_batch=4096, merge_lora=False)
    with (
        mock.patch.object(Policy, "embeddings", noting_vectors),
        mock.patch.object(Policy, "train_step", noting_products),
    ):
        harness.train(tmp_path, tiny_model(), recipe="embedding", **settings)
    replayed, first, without_dropout = products[-1]
    assert replayed == pytest.approx(first, abs=1e-4) and abs(first - without_dropout) > 1e-2
