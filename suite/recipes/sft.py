"""Supervised fine-tuning and pre-training, which differ only in their rows."""

from collections.abc import Iterator

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.recipes import PretrainSettings, SftSettings
from suite.losses.likelihood import CrossEntropy


def sft(run: Run, settings: SftSettings | PretrainSettings) -> Iterator[Metrics]:
    for batch in run.batches():
        yield run.policy.train_step(batch.groups, CrossEntropy())
