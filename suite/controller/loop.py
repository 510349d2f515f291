"""The loop around every recipe: when to log, validate and save."""

import time
from dataclasses import replace
from typing import NamedTuple

from suite import recipes
from suite.batch.order import RowOrder
from suite.checkpoint.checkpoints import Owed, Progress
from suite.checkpoint.writer import CheckpointWriter
from suite.client import driver
from suite.client.run import Run
from suite.common.errors import ConfigError, NoReplicas, RunError, Stopped, WorkerFault
from suite.common.json_log import LogRow
from suite.common.metrics import numbers
from suite.config.config import Config
from suite.controller.inputs import Inputs
from suite.controller.processes import Processes
from suite.controller.run_log import RunLog
from suite.controller.save_policy import SavePolicy
from suite.controller.validation import Validation
from suite.methods.method import Method
from suite.telemetry.profiler import profiled


class LoadedRun(NamedTuple):
    run: Run
    processes: Processes
    inputs: Inputs
    order: RowOrder
    writer: CheckpointWriter
    method: Method
    owed: Owed | None  # by the checkpoint that it resumed from


class Loop:
    def __init__(self, config: Config, loaded: LoadedRun, log: RunLog, save_policy: SavePolicy) -> None:
        self._config = config
        self._run, self._processes, inputs, self._order, self._writer, self._method, self._owed = loaded
        self._data = inputs.data
        self._log = log
        self._save_policy = save_policy
        self._validation = Validation(config, self._run, inputs)
        self._overtaken: list[int] = []  # as of the latest step
        self._unsaved: int | None = None  # the latest step, if a run could go on from it and no checkpoint has it

    def train(self) -> None:
        try:
            self._take_steps()
        except (WorkerFault, Stopped):
            raise
        except NoReplicas as error:
            saved = f"Saved step {self._unsaved} and stopped" if self._rescue() else "Stopped"
            raise Stopped(f"{saved}, since {error}.") from None
        except (Exception, SystemExit):
            if self._rescue():
                self._log.display.say(
                    f"Saved step {self._unsaved}. Once the fault below is mended, run again to go on from there."
                )
            raise

    def _take_steps(self) -> None:
        settings, algorithm = self._config.run, self._config.algorithm
        done, last = self._run.policy.version, self._order.steps
        self._log.rewind(done)
        if not done:
            self._validate(0, "Before training")
        elif self._owed:
            self._validate_again(done)
        self._log.display.begin_steps(done, last)
        steps = range(done + 1, last + 1)
        rows = ([self._data.train[index] for index in self._order.indices(step)] for step in steps)
        recipe = driver.train(recipes.recipe_of(self._config, training=True), self._run, algorithm, rows)
        save_is_due = False
        for step in steps:
            row: LogRow = {"step": step}
            with profiled(self._config, self._processes.groups(), step), self._log.recorder.step(row):
                metrics, completions, self._overtaken = next(recipe)
                row |= numbers(metrics)
            self._save_policy.control.trained = True
            # A save waits until what was sampled has been trained on, so that resuming repeats the run exactly.
            may_save = (step - done) % algorithm.steps_per_batch == 0
            self._unsaved = step if may_save and row.get("grad_norm", 0) is not None else None
            save_is_due |= self._is_save_step(step)
            saves = step == last or (save_is_due and may_save)
            if saves:
                save_is_due = False
            self._log.step(row, completions, logged=saves or step == 1 or step % settings.logging_steps == 0)
            if step == last:
                self._log.display.end_steps()
            self._writer.commit(wait=False)
            validates = saves or (settings.eval_steps and step % settings.eval_steps == 0)
            score = None
            if validates:
                self._owed = "validation and save" if saves else "validation"
                score = self._validate(step, "After training" if step == last else None)
                self._owed = None
            by_the_clock = may_save and self._save_policy.wants_save(self._writer.seconds)
            if saves or by_the_clock:
                self._save(step, score if saves else None, temporary=not saves)

    def _rescue(self) -> bool:
        """Save the steps so far. The failure is not the trainer's, which is well. Return whether it did."""
        step = self._unsaved
        if step != self._run.policy.version:
            return False
        self._log.display.end_steps()
        try:
            progress = replace(self._progress(step, score=None, temporary=step < self._order.steps), owed=self._owed)
            self._writer.save(progress, self._method.files, wait=True, to_resume=True)
        except (ConfigError, RunError, OSError) as error:
            self._log.display.say(f"Warning: step {step} could not be saved: {error}")
            return False
        return True

    def _validate_again(self, step: int) -> None:
        """It failed, and the step was rescued. Its checkpoint becomes what an unbroken run would have saved."""
        regular = self._owed == "validation and save"
        score = self._validate(step, "After training" if step == self._order.steps else None)
        self._writer.amend(self._progress(step, score if regular else None, temporary=not regular))
        self._owed = None

    def _is_save_step(self, step: int) -> bool:
        if self._config.run.save_strategy == "epoch":
            return self._order.ends_epoch(step)
        return step % self._config.run.save_steps == 0

    def _validate(self, step: int, title: str | None) -> float | None:
        """Return the value of the metric that chooses the best checkpoint."""
        if not self._validation.rows_in(self._data.validation):
            return None
        started = time.perf_counter()
        sets = self._data.validation_sets.items()
        results = [result for name, rows in sets for result in self._validation.measure(name, rows)]
        values = self._validation.summarise(results)
        if (metric := self._config.best_metric) not in values:
            problem = f"`metric_for_best_model: {metric}` is not a validation metric of {self._config.recipe_name}"
            raise ConfigError(f"{self._config.name}: {problem}. Choose from {', '.join(values)}.")
        row: LogRow = {"step": step} | {f"eval_{name}": value for name, value in values.items()}
        row["eval_time"] = self._save_policy.validation_seconds = time.perf_counter() - started
        samples = [sample for result in results for sample in result.labelled_samples()]
        self._log.validation(row, title, one_per_prompt=samples[:: self._config.validation_samples])
        if samples and self._config.validation and self._config.validation.save_eval_samples:
            self._log.validation_samples(step, samples)
        return values[metric]

    def _progress(self, step: int, score: float | None, temporary: bool) -> Progress:
        rows = min(self._order.rows_before(step + 1), self._order.total_rows)
        overtaken = self._order.overtaken_after(rows, self._overtaken)
        return Progress(step, rows, score, self._validation.identity(self._data.validation), temporary, None, overtaken)

    def _save(self, step: int, score: float | None, temporary: bool) -> None:
        """A temporary checkpoint leaves no trace in the metrics, which so stay those of an unbroken run."""
        started = time.perf_counter()
        finished = step == self._order.steps
        stopping = self._save_policy.urgent and not finished
        self._unsaved = None
        progress = self._progress(step, score, temporary)
        self._writer.save(progress, self._method.files, wait=finished or stopping, to_resume=temporary or stopping)
        reason = self._save_policy.saved(self._writer.seconds)
        if not temporary:
            self._log.saved(time.perf_counter() - started)
        if reason and not finished:
            raise Stopped(f"Saved step {step} and stopped, since {reason}.")
