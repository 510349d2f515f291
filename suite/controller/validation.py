"""Running a recipe's validation over the validation sets, and summing it up."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from suite import recipes
from suite.batch.groups import Example
from suite.client import driver
from suite.client.evaluation import pass_at, standard_error
from suite.client.run import Run
from suite.common.json_log import LogRow
from suite.common.metrics import Mean, Metrics, combine, numbers
from suite.config.config import Config
from suite.controller.inputs import Inputs
from suite.data.dataset import Dataset


class Measured(NamedTuple):
    """What the recipe yielded once: as a rule, for one batch."""

    set_name: str  # empty for a set without one
    rows_done: int  # of that set, with these
    metrics: Metrics
    samples: list[LogRow]

    def labelled_samples(self) -> list[LogRow]:
        return (
            [sample | {"validation_set": self.set_name} for sample in self.samples] if self.set_name else self.samples
        )


class _Outcome(NamedTuple):
    """One prompt's samples."""

    task: str | None
    reward: float  # their mean
    tries: int  # those with a verdict
    passes: int


@dataclass
class _Tally:
    metrics: Metrics = field(default_factory=dict)
    outcomes: list[_Outcome] = field(default_factory=list)


class Validation:
    def __init__(self, config: Config, run: Run, inputs: Inputs) -> None:
        self._config, self._run = config, run
        self._reward_rows = inputs.reward_rows

    def rows_in(self, rows: Dataset) -> int:
        """How many of them `eval_iters` lets count."""
        batches = self._config.run.eval_iters
        return len(rows) if batches < 0 else min(len(rows), batches * self._config.rows_per_step)

    def identity(self, rows: Dataset) -> str:
        """Two scores can be compared where this is the same."""
        if not self.rows_in(rows):
            return ""
        settings = self._config.validation
        sampling = (settings.eval_temperature, settings.eval_num_generations) if settings else ()
        own_sampling = sampling if any(each is not None for each in sampling) else ()
        return "/".join(map(str, (rows.fingerprint, self._config.run.eval_iters, *own_sampling)))

    def measure(self, name: str, rows: Dataset, rows_done: int = 0) -> Iterator[Measured]:
        """From `rows_done` on, the results are those of a pass from the start."""
        config, count = self._config, self.rows_in(rows)

        def batches() -> Iterator[list[Example]]:
            nonlocal rows_done
            while rows_done < count:
                start, rows_done = rows_done, min(rows_done + config.rows_per_step, count)
                yield [rows[index] for index in range(start, rows_done)]

        if rows_done < count:
            recipe = recipes.recipe_of(config, training=False)
            earlier = rows_done * config.validation_samples
            results = driver.validate(recipe, self._run, config.algorithm, batches(), samples_before=earlier)
            for metrics, samples in results:
                yield Measured(name, rows_done, metrics, samples)

    def summarise(self, results: Iterable[Measured]) -> dict[str, float | None]:
        """The metrics of all rows together, and then each named set's as SET/METRIC."""
        tallies = {"": _Tally()}
        for result in results:
            outcomes = list(self._outcomes(result.samples))
            for name in {"", result.set_name}:
                tally = tallies.setdefault(name, _Tally())
                tally.metrics = combine([tally.metrics, result.metrics])
                tally.outcomes += outcomes
        values: Metrics = {}
        for name, tally in tallies.items():
            values |= _prefixed(name, tally.metrics | self._estimates(tally.outcomes))
            for task in dict.fromkeys(each.task for each in tally.outcomes if each.task is not None):
                own = [each for each in tally.outcomes if each.task == task]
                values |= _prefixed(name, _prefixed(f"tasks/{task}", self._estimates(own)))
        return numbers(values)

    def _outcomes(self, samples: list[LogRow]) -> Iterator[_Outcome]:
        size = self._config.validation_samples
        for start in range(0, len(samples), size):
            group = samples[start : start + size]
            rewards = [each["reward"] for each in group if each["reward"] is not None]
            verdicts = [each["passed"] for each in group if each["passed"] is not None]
            mean = sum(rewards) / len(rewards) if rewards else math.nan
            yield _Outcome(self._reward_rows.task(group[0]), mean, len(verdicts), sum(verdicts))

    def _estimates(self, outcomes: list[_Outcome]) -> Metrics:
        """A prompt is the unit of the standard errors, since its samples are not independent of each other."""
        if not (outcomes and self._config.reward_count):
            return {}
        _, rewards, tries, passes = map(np.array, zip(*outcomes, strict=True))
        estimates: Metrics = {"reward_stderr": standard_error(rewards)}
        for k in self._config.pass_ks:
            chances = pass_at(k, tries, passes)
            estimates |= {f"pass@{k}": Mean.of(chances), f"pass@{k}_stderr": standard_error(chances)}
        return estimates


def _prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}" if prefix else name: value for name, value in metrics.items()}
