"""Rerankers: a score for each document beside its query, from a score head or the logits of yes and no."""

from collections.abc import Iterator

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.recipes import GenerativeRerankerSettings, RankingSettings
from suite.losses.ranking import RankingLoss, RankingTargets


def reranker(run: Run, settings: RankingSettings) -> Iterator[Metrics]:
    words: tuple[str, ...] = ()
    if isinstance(settings, GenerativeRerankerSettings):
        words = settings.generative_reranker_positive_token, settings.generative_reranker_negative_token
    tokens = tuple(map(run.tokenizer.token_id, words))
    loss = RankingLoss(settings.loss_type == "listwise_reranker", settings.listwise_reranker_temperature, tokens)
    for examples in run.batches:
        relevant = [label for example in examples for label in example.labels]
        yield run.policy.train_step([example.group for example in examples], loss, RankingTargets(relevant))
