"""Rerankers: a score for each document beside its query, from a score head or the logits of yes and no."""

from collections.abc import Iterator

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.recipes import RankingSettings
from suite.losses.ranking import RankingLoss, RankingTargets


def reranker(run: Run, settings: RankingSettings) -> Iterator[Metrics]:
    loss = RankingLoss(
        listwise=settings.loss_type == "listwise_reranker",
        temperature=settings.listwise_reranker_temperature,
        tokens=tuple(run.token_id(word) for word in settings.label_words.values()),
    )
    for batch in run.batches():
        yield run.policy.train_step(batch.groups, loss, RankingTargets(relevant=batch.labels))
