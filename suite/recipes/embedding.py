"""Text embeddings: the unit hidden state at a text's last token."""

from collections.abc import Iterator

import numpy as np

from suite.batch.groups import Group, per_sequence
from suite.client.batches import Batch
from suite.client.evaluation import retrieval_metrics
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.recipes import EmbeddingSettings
from suite.losses.embedding import CachedGradient, GradientTargets, InfoNce, PairLoss, PairTargets


def embedding(run: Run, settings: EmbeddingSettings) -> Iterator[Metrics]:
    """Move each query towards its positive, and away from its negatives."""
    step = _infonce_step if settings.loss_type == "infonce" else _pair_step
    for batch in run.batches():
        yield step(run, batch, settings)


def validate(run: Run, settings: EmbeddingSettings) -> Iterator[Metrics]:
    """Every query searches all the validation set's documents."""
    infonce = InfoNce(temperature=settings.infonce_temperature, in_batch=settings.infonce_use_batch)
    examples, all_vectors = [], []
    for batch in run.batches():
        vectors = run.policy.embeddings(batch.groups)
        examples += batch.examples
        all_vectors.append(vectors)
        if settings.loss_type == "infonce":
            loss, _ = infonce.with_gradient(vectors, batch.groups)
            yield {"loss": Mean(total=loss, size=len(batch))}
        else:
            yield _pair_step(run, batch, settings)
    yield retrieval_metrics(np.concatenate(all_vectors), examples)


def _infonce_step(run: Run, batch: Batch, settings: EmbeddingSettings) -> Metrics:
    """InfoNCE couples the whole batch: embed it, differentiate the loss, and carry that gradient into the model."""
    infonce = InfoNce(temperature=settings.infonce_temperature, in_batch=settings.infonce_use_batch)
    loss, gradient = infonce.with_gradient(run.policy.embeddings(batch.groups), batch.groups)
    metrics = run.policy.train_step(batch.groups, CachedGradient(), GradientTargets(gradient=gradient))
    return metrics | {"loss": Mean(total=loss, size=len(batch))}


def _pair_step(run: Run, batch: Batch, settings: EmbeddingSettings) -> Metrics:
    # The query and its positive.
    pairs = [Group(group.prefix, group.branches[:2], images=group.images) for group in batch.groups]
    loss = PairLoss(margin=settings.contrastive_margin if settings.loss_type == "contrastive" else None)
    return run.policy.train_step(pairs, loss, PairTargets(similarity=per_sequence(pairs, batch.labels)))
