"""Where each step's metrics and completions go: the run folder, the trackers, status.json and the screen."""

from pathlib import Path

from suite.checkpoint.checkpoints import Checkpoints
from suite.common.errors import RunError
from suite.common.json_log import JsonlLog, LogRow, put_aside
from suite.config.sections import RunSettings
from suite.telemetry.display import Display, summary
from suite.telemetry.recorder import Recorder

_FINAL_KEYS = ("last_model_checkpoint", "best_model_checkpoint", "best_metric")
_VALIDATION = "validation"
_MOST_SKIPPED = 5
_MOST_UNREWARDED = 10  # steps in a row, before a warning
_SAMPLES_SHOWN = 4


class RunLog:
    def __init__(self, settings: RunSettings, display: Display, recorder: Recorder, status: LogRow) -> None:
        self.display = display
        self.recorder = recorder
        self._settings = settings
        self._status = status
        self._metrics = JsonlLog(settings.output_dir / "logging.jsonl")
        self._completions = JsonlLog(settings.output_dir / "completions.jsonl")
        self._skipped_in_a_row = self._skipped = 0  # steps
        self._step_seconds = 0.0  # smoothed
        self._unrewarded = 0  # steps in a row
        self._warned = False
        self._mark: LogRow = {}  # for the next row

    def rewind(self, step: int) -> None:
        """Forget what was logged after the step that the run resumes from."""
        self._metrics.rewind(step, without=_FINAL_KEYS)
        self._completions.rewind(step)
        samples = self._settings.output_dir / _VALIDATION
        if not step:
            put_aside(samples)
        for path in samples.glob("step-*.jsonl"):
            if (number := path.stem.removeprefix("step-")).isdecimal() and int(number) > step:
                path.unlink()
        self._skipped = max((row.get("skipped_steps", 0) for row in self._metrics), default=0)

    def mark_changes(self, changes: list[str]) -> None:
        if changes:
            self._mark = {"changed": "; ".join(changes)}
            self.display.say(f"Note: the run goes on with changes since its checkpoint: {self._mark['changed']}.")
            self.recorder.event("change", self._mark["changed"])

    def close(self) -> None:
        """Write the rows that a full disk has held back."""
        for name, log in (("logging.jsonl", self._metrics), ("completions.jsonl", self._completions)):
            if not log.flush():
                self.display.say(f"Warning: {name} lacks its last rows, which still cannot be written.")

    def step(self, row: LogRow, completions: list[LogRow], logged: bool) -> None:
        step = row["step"]
        self._metrics.flush()
        skipped = row.get("grad_norm", 0) is None
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        self._skipped += skipped
        if self._skipped:
            row["skipped_steps"] = self._skipped
        self._step_seconds += (row["step_time"] - self._step_seconds) * (0.3 if self._step_seconds else 1)
        self._status |= {key: row[key] for key in ("step", "loss", "reward") if key in row}
        self._status["seconds_left"] = round(self._step_seconds * (self._status["steps"] - step))
        if logged or skipped:
            self._metrics.append([row | self._mark])
            self._mark = {}
            self.recorder.log(row)
        self.recorder.samples(step, completions)
        if self._settings.log_completions and completions:
            self._completions.append({"step": step, **each} for each in completions)
        self.display.step(row, logged)
        if skipped:
            self.display.say(f"Warning: the gradient of step {step} is not finite, so the update was skipped.")
        if self._skipped_in_a_row == _MOST_SKIPPED:
            raise RunError(
                f"{_MOST_SKIPPED} gradients in a row were not finite. Check the model's weights, or lower `lr` and run "
                "again, to go on from the last checkpoint before the run diverged."
            )
        self._warn_of_samples(row)

    def _warn_of_samples(self, row: LogRow) -> None:
        step = row["step"]
        unrewarded = row.get("reward") == 0 or row.get("unscored_share") == 1
        self._unrewarded = self._unrewarded + 1 if unrewarded else 0
        if self._unrewarded == _MOST_UNREWARDED:
            self.display.say(
                f"Warning: no completion of the last {_MOST_UNREWARDED} steps got a reward, so they teach nothing. "
                "Set `log_completions: true`, and compare them with the rows' answers."
            )
        if row.get("truncated_share", 0) > 0.5 and not self._warned:
            self._warned = True
            self.display.say(
                f"Warning: {row['truncated_share']:.0%} of step {step}'s completions were cut off. "
                "If that is not intended, raise `max_completion_length`."
            )

    def validation(self, row: LogRow, title: str | None, one_per_prompt: list[LogRow]) -> None:
        """With a title, a few of the samples are shown too."""
        self._metrics.append([row])
        self.recorder.log(row)
        when = title or f"At step {row['step']}"
        self.display.say(f"{when}, on the validation rows: {summary(row, 'eval_')}")
        for sample in one_per_prompt[:_SAMPLES_SHOWN] if title else ():
            prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
            reward = "none" if sample["reward"] is None else f"{sample['reward']:.2f}"
            self.display.say(f"  {prompt[-60:]!r} -> {sample['completion'][:100]!r} (reward {reward})")

    def validation_samples(self, step: int, samples: list[LogRow]) -> None:
        path = self._settings.output_dir / _VALIDATION / f"step-{step}.jsonl"
        try:
            path.parent.mkdir(exist_ok=True)
            JsonlLog(path).rewrite(samples)
        except OSError as error:
            self.display.say(f"Warning: cannot write {path} ({error.strerror}).")

    def saved(self, seconds: float) -> None:
        self._metrics.amend({"save_time": seconds}, having="step_time")

    def finish(self, best_metric: str) -> Path:
        """Return the last checkpoint."""
        folder = self._settings.output_dir
        last, best = Checkpoints(folder).latest(), Checkpoints(folder).best()
        assert last
        values = (str(last.path), str(best.path), best.progress.score) if best else (str(last.path), None, None)
        self._metrics.amend(dict(zip(_FINAL_KEYS, values, strict=True)))
        self.display.say(f"Checkpoint: {last.path}")
        if last.merged.exists():
            self.display.say(f"Merged:     {last.merged}")
        if best and best.path != last.path:
            self.display.say(f"Best:       {best.path} ({best_metric} {best.progress.score:.4g})")
        if warning := Checkpoints(folder).unsaved_best():
            self.display.say(warning)
        for label, name in (("Curves:", "images"), ("Report:", "report.html"), ("Metrics:", "logging.jsonl")):
            self.display.say(f"{label:<12}{folder / name}")
        return last.path
