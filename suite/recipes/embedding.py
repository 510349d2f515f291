"""Text embeddings: the unit hidden state at a text's last token."""

from collections.abc import Iterator

import numpy as np
import torch

from suite.batch.groups import Array, Example, Group, branches
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.recipes import EmbeddingSettings
from suite.losses.embedding import GradientTargets, InfoNce, PairLoss, PairTargets, Replay
from suite.losses.loss import HeadSpec

_QUERIES_AT_ONCE = 256


def embedding(run: Run, settings: EmbeddingSettings) -> Iterator[Metrics]:
    for examples in run.batches:
        if settings.loss_type != "infonce":
            yield _pair_step(run, examples, settings)
            continue
        # InfoNCE couples the whole batch: embed it, differentiate the loss, replay that through the model.
        groups = [example.group for example in examples]
        vectors = torch.from_numpy(_embed(run, groups)).requires_grad_()
        loss = _infonce(vectors, groups, settings)
        gradients = torch.autograd.grad(loss, vectors)[0].numpy()[:, None]
        metrics = run.policy.train_step(groups, Replay(), GradientTargets(gradients))
        yield metrics | {"loss": Mean(loss.item(), len(groups))}


def validate(run: Run, settings: EmbeddingSettings) -> Iterator[Metrics]:
    """Every query searches all the validation set's documents."""
    examples, parts = [], []
    for batch in run.batches:
        groups = [example.group for example in batch]
        examples += batch
        parts.append(_embed(run, groups))
        if settings.loss_type == "infonce":
            yield {"loss": Mean(_infonce(torch.from_numpy(parts[-1]), groups, settings).item(), len(groups))}
        else:
            yield _pair_step(run, batch, settings)
    ranks = retrieval_ranks(np.concatenate(parts), examples)
    yield {"mrr": Mean.of(1 / ranks), **{f"recall@{k}": Mean.of(ranks <= k) for k in (1, 5, 10)}}


def retrieval_ranks(vectors: Array, examples: list[Example]) -> Array:
    """The place of each query's positive among the distinct documents. A tie counts against it."""
    groups = [example.group for example in examples]
    queries = np.cumsum([0, *(len(group.branches) for group in groups)])[:-1]
    texts = _text_numbers(groups)
    documents = np.delete(np.arange(len(texts)), queries)
    numbers, first = np.unique(texts[documents], return_index=True)
    corpus = vectors[documents[first]]
    asking = queries[[not example.labels or example.labels[0] >= 0.5 for example in examples]]
    ranks = [np.zeros(0)]
    for start in range(0, len(asking), _QUERIES_AT_ONCE):
        part = asking[start : start + _QUERIES_AT_ONCE]
        scores = vectors[part] @ corpus.T
        own = scores[np.arange(len(part)), np.searchsorted(numbers, texts[part + 1])]
        ranks.append((scores >= own[:, None]).sum(1))
    return np.concatenate(ranks)


def _embed(run: Run, groups: list[Group]) -> Array:
    return np.concatenate(run.policy.read(groups, HeadSpec("embedding")))


def _text_numbers(groups: list[Group]) -> Array:
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(branch.tokens.tobytes(), len(numbers)) for branch in branches(groups)])


def _infonce(vectors: torch.Tensor, groups: list[Group], settings: EmbeddingSettings) -> torch.Tensor:
    sizes = torch.tensor([len(group.branches) for group in groups])
    loss = InfoNce(settings.infonce_temperature, settings.infonce_use_batch)
    return loss(vectors, sizes, torch.from_numpy(_text_numbers(groups)))


def _pair_step(run: Run, examples: list[Example], settings: EmbeddingSettings) -> Metrics:
    pairs = [Group(example.group.prefix, example.group.branches[:2]) for example in examples]
    labels = [example.labels[0] for example in examples for _ in range(2)]
    margin = settings.contrastive_margin if settings.loss_type == "contrastive" else None
    return run.policy.train_step(pairs, PairLoss(margin), PairTargets(labels))
