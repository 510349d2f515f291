"""The loop around every recipe: when to log, validate and save."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from suite import recipes
from suite.batch.groups import Example
from suite.batch.order import RowOrder
from suite.checkpoint.checkpoints import Progress
from suite.checkpoint.writer import CheckpointWriter
from suite.client.run import Run, run_recipe
from suite.common.errors import ConfigError, Stopped
from suite.common.json_log import LogRow
from suite.common.metrics import combine, numbers
from suite.config.config import Config
from suite.controller.run_log import RunLog
from suite.controller.save_policy import SavePolicy
from suite.data.dataset import Data, Dataset
from suite.rpc.workers import Workers
from suite.telemetry.profiler import profiled


class LoadedRun(NamedTuple):
    run: Run
    workers: Workers
    data: Data
    order: RowOrder
    writer: CheckpointWriter


class Loop:
    def __init__(self, config: Config, loaded: LoadedRun, log: RunLog, save_policy: SavePolicy) -> None:
        self._config = config
        self._run, self._workers, self._data, self._order, self._writer = loaded
        self._log = log
        self._save_policy = save_policy
        self._validation = loaded.data.validation if config.run.eval_iters else None

    def train(self) -> None:
        settings, algorithm = self._config.run, self._config.algorithm
        done, last = self._run.policy.version, self._order.steps
        self._log.rewind(done)
        if not done:
            self._validate(0, "Before training")
        self._log.display.begin_steps(done, last)
        steps = range(done + 1, last + 1)
        rows = ([self._data.train[index] for index in self._order.indices(step)] for step in steps)
        recipe = run_recipe(recipes.TRAIN[algorithm.recipe], self._run, algorithm, rows, training=True)
        save_is_due = False
        for step in steps:
            row: LogRow = {"step": step}
            with profiled(self._config, self._workers, step), self._log.recorder.step(row):
                metrics, completions = next(recipe)
                row |= numbers(metrics)
            self._save_policy.control.trained = True
            # A save waits until what was sampled has been trained on, so that resuming repeats the run exactly.
            may_save = (step - done) % algorithm.steps_per_batch == 0
            save_is_due |= self._is_save_step(step)
            saves = step == last or (save_is_due and may_save)
            if saves:
                save_is_due = False
            self._log.step(row, completions, logged=saves or step == 1 or step % settings.logging_steps == 0)
            if step == last:
                self._log.display.end_steps()
            self._writer.commit(wait=False)
            validates = saves or (settings.eval_steps and step % settings.eval_steps == 0)
            score = self._validate(step, "After training" if step == last else None) if validates else None
            by_the_clock = may_save and self._save_policy.wants_save(self._writer.seconds)
            if saves or by_the_clock:
                self._save(step, score if saves else None, temporary=not saves)

    def _is_save_step(self, step: int) -> bool:
        if self._config.run.save_strategy == "epoch":
            return self._order.ends_epoch(step)
        return step % self._config.run.save_steps == 0

    def _validate(self, step: int, title: str | None) -> float | None:
        """Return the value of the metric that chooses the best checkpoint."""
        if not self._validation:
            return None
        started = time.perf_counter()
        algorithm, rows = self._config.algorithm, self._validation_batches(self._validation)
        results = list(run_recipe(recipes.VALIDATE[algorithm.recipe], self._run, algorithm, rows, training=False))
        values = numbers(combine(metrics for metrics, _ in results))
        if (metric := self._config.best_metric) not in values:
            problem = f"`metric_for_best_model: {metric}` is not a validation metric of {algorithm.recipe}"
            raise ConfigError(f"{self._config.name}: {problem}. Choose from {', '.join(values)}.")
        row: LogRow = {"step": step} | {f"eval_{name}": value for name, value in values.items()}
        row["eval_time"] = self._save_policy.validation_seconds = time.perf_counter() - started
        one_per_prompt = [each for _, completions in results for each in completions[:: algorithm.samples_per_row]]
        self._log.validation(row, title, one_per_prompt)
        return values[metric]

    def _validation_batches(self, rows: Dataset) -> Iterator[list[Example]]:
        size, most = self._config.rows_per_step, self._config.run.eval_iters
        for start in range(0, len(rows), size)[: most if most > 0 else None]:
            yield [rows[index] for index in range(start, min(start + size, len(rows)))]

    def _save(self, step: int, score: float | None, temporary: bool) -> None:
        """A temporary checkpoint leaves no trace in the metrics, which so stay those of an unbroken run."""
        started = time.perf_counter()
        finished = step == self._order.steps
        stopping = self._save_policy.urgent and not finished
        rows = min(self._order.rows_before(step + 1), self._order.total_rows)
        scored_on = f"{self._validation.fingerprint}/{self._config.run.eval_iters}" if self._validation else ""
        progress = Progress(step, rows, score, scored_on, temporary)
        self._writer.save(progress, wait=finished or stopping, to_resume=temporary or stopping)
        reason = self._save_policy.saved(self._writer.seconds)
        if not temporary:
            self._log.saved(time.perf_counter() - started)
        if reason and not finished:
            raise Stopped(f"Saved step {step} and stopped, since {reason}.")
