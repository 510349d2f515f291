"""The loop around every recipe: logging, validation and saving."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

from suite.batch.groups import Example
from suite.batch.order import RowOrder
from suite.checkpoint.checkpoints import Checkpoints, Progress
from suite.checkpoint.saver import Saver
from suite.client.run import Run
from suite.common.errors import ConfigError, RunError, Stopped
from suite.common.json_log import JsonlLog, LogRow
from suite.common.metrics import combine, numbers
from suite.config.config import Config
from suite.controller.save_policy import SavePolicy
from suite.data.dataset import Dataset
from suite.recipes import catalogue
from suite.telemetry.display import Display, summary
from suite.telemetry.profiler import profiled
from suite.telemetry.recorder import Recorder

_FINAL_KEYS = ("last_model_checkpoint", "best_model_checkpoint", "best_metric")
_MOST_SKIPPED = 5
_SAMPLES_SHOWN = 4


class Loop:
    def __init__(
        self,
        config: Config,
        run: Run,
        order: RowOrder,
        validation: Dataset,
        saver: Saver,
        save_policy: SavePolicy,
        display: Display,
        recorder: Recorder,
    ) -> None:
        self._recorder, self._save_policy, self._control = recorder, save_policy, save_policy.control
        self._config, self._settings = config, config.run
        self._run, self._order, self._saver, self._display = run, order, saver, display
        self._validation = validation if config.run.eval_iters and len(validation) else None
        self._log = JsonlLog(config.run.output_dir / "logging.jsonl")
        self._completions = JsonlLog(config.run.output_dir / "completions.jsonl")
        self._skipped = self._all_skipped = 0  # steps in a row, and in the whole run
        self._step_seconds = 0.0  # smoothed
        self._warned = False

    def train(self) -> None:
        done, last = self._run.policy.version, self._order.steps
        self._log.rewind(done, without=_FINAL_KEYS)
        self._completions.rewind(done)
        self._all_skipped = max((row.get("skipped_steps", 0) for row in self._log), default=0)
        if not done:
            self._validate(0, "Before training")
        self._display.begin_steps(done, last)
        recipe = catalogue.TRAIN[self._config.algorithm.recipe](self._run, self._config.algorithm)
        due = False
        for step in range(done + 1, last + 1):
            row: LogRow = {"step": step}
            with profiled(self._config, self._run.policy.workers, step), self._recorder.step(row):
                row |= numbers(next(recipe))
            self._control.trained = True
            # A save waits until what was sampled has been trained on, so that resuming repeats the run exactly.
            may_save = (step - done) % self._config.algorithm.steps_per_batch == 0
            due = due or self._is_due(step, self._settings.save_steps)
            saves = step == last or (due and may_save)
            due = due and not saves
            self._record(row, logged=saves or step == 1 or step % self._settings.logging_steps == 0)
            if step == last:
                self._display.end_steps()
            self._saver.settle(wait=False)
            validates = saves or (self._settings.eval_steps and step % self._settings.eval_steps == 0)
            score = self._validate(step, "After training" if step == last else None) if validates else None
            by_the_clock = may_save and self._save_policy.wants_save(self._saver.seconds)
            if saves or by_the_clock:
                self._save(step, score if saves else None, temporary=not saves)

    def _is_due(self, step: int, every: int) -> bool:
        return self._order.ends_epoch(step) if self._settings.save_strategy == "epoch" else step % every == 0

    def _record(self, row: LogRow, logged: bool) -> None:
        self._skipped = self._skipped + 1 if row["grad_norm"] is None else 0
        self._all_skipped += bool(self._skipped)
        if self._all_skipped:
            row["skipped_steps"] = self._all_skipped
        self._step_seconds += (row["step_time"] - self._step_seconds) * (0.3 if self._step_seconds else 1)
        self._control.progress |= {key: row[key] for key in ("step", "loss", "reward") if key in row}
        self._control.progress["seconds_left"] = round(self._step_seconds * (self._order.steps - row["step"]))
        if logged or self._skipped:
            self._log.append([row])
            self._recorder.log(row)
        self._recorder.samples(row["step"], self._run.completions)
        if self._settings.log_completions and self._run.completions:
            self._completions.append({"step": row["step"], **each} for each in self._run.completions)
        self._run.completions.clear()
        self._display.step(row, logged)
        if self._skipped:
            self._display.say(f"Warning: the gradient of step {row['step']} is not finite, so the update was skipped.")
        if self._skipped == _MOST_SKIPPED:
            raise RunError(
                f"{_MOST_SKIPPED} gradients in a row were not finite. Lower `lr`, and check the model's weights."
            )
        if row.get("truncated_share", 0) > 0.5 and not self._warned:
            self._warned = True
            self._display.say(
                f"Warning: {row['truncated_share']:.0%} of step {row['step']}'s completions were cut off. "
                "If that is not intended, raise `max_completion_length`."
            )

    def _validate(self, step: int, title: str | None) -> float | None:
        """Return the value of the metric that chooses the best checkpoint."""
        if not self._validation:
            return None
        started, algorithm = time.perf_counter(), self._config.algorithm
        policy = dataclasses.replace(self._run.policy, training=False)
        run = dataclasses.replace(self._run, policy=policy, batches=self._batches(self._validation), completions=[])
        values = numbers(combine(catalogue.VALIDATE[algorithm.recipe](run, algorithm)))
        if (metric := self._config.best_metric) not in values:
            problem = f"`metric_for_best_model: {metric}` is not a validation metric of {algorithm.recipe}"
            raise ConfigError(f"{self._config.name}: {problem}. Choose from {', '.join(values)}.")
        row: LogRow = {"step": step} | {f"eval_{name}": value for name, value in values.items()}
        row["eval_time"] = self._save_policy.validation_seconds = time.perf_counter() - started
        self._log.append([row])
        self._recorder.log(row)
        self._display.say(f"{title or f'At step {step}'}, on the validation rows: {summary(row, 'eval_')}")
        for sample in run.completions[:: algorithm.samples_per_row][:_SAMPLES_SHOWN] if title else ():
            prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
            reward = "none" if sample["reward"] is None else f"{sample['reward']:.2f}"
            self._display.say(f"  {prompt[-60:]!r} -> {sample['completion'][:100]!r} (reward {reward})")
        return values[metric]

    def _batches(self, rows: Dataset) -> Iterator[list[Example]]:
        size, most = self._config.rows_per_step, self._settings.eval_iters
        for start in range(0, len(rows), size)[: most if most > 0 else None]:
            yield [rows[index] for index in range(start, min(start + size, len(rows)))]

    def _save(self, step: int, score: float | None, temporary: bool) -> None:
        """A temporary checkpoint leaves no trace in the metrics, which so stay those of an unbroken run."""
        started, finished = time.perf_counter(), step == self._order.steps
        rows = min(self._order.rows_before(step + 1), self._order.total_rows)
        judged_on = f"{self._validation.fingerprint}/{self._settings.eval_iters}" if self._validation else ""
        progress, stopping = (
            Progress(step, rows, score, judged_on, temporary),
            self._save_policy.urgent and not finished,
        )
        self._saver.save(progress, wait=finished or stopping, to_resume=temporary or stopping)
        reason = self._save_policy.saved(self._saver.seconds)
        if not temporary:
            self._log.amend({"save_time": time.perf_counter() - started}, having="step_time")
        if reason and not finished:
            raise Stopped(f"Saved step {step} and stopped, since {reason}.")


def finish(config: Config, checkpoints: Checkpoints, display: Display) -> Path:
    folder, last, best = config.run.output_dir, checkpoints.latest(), checkpoints.best()
    assert last
    log = JsonlLog(folder / "logging.jsonl")
    log.amend(
        dict(zip(_FINAL_KEYS, (str(last.path), best and str(best.path), best and best.progress.score), strict=True))
    )
    display.say(f"Checkpoint: {last.path}")
    if last.merged.exists():
        display.say(f"Merged:     {last.merged}")
    if best and best.path != last.path:
        display.say(f"Best:       {best.path} ({config.best_metric} {best.progress.score:.4g})")
    for label, name in (("Curves:", "images"), ("Report:", "report.html"), ("Metrics:", "logging.jsonl")):
        display.say(f"{label:<12}{folder / name}")
    return last.path
