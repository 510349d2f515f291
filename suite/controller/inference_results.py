"""What `eval` and `generate` have done so far, a file per batch, and the outputs that are made from those."""

import json
from collections.abc import Iterator
from typing import Any

from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog, LogRow, redacted, replace_text, write_json
from suite.common.metrics import Mean
from suite.config.inference import Inference
from suite.controller.validation import Measured

FORMAT_VERSION = 1
_RECORD = "inference.json"
_METRICS = "metrics.json"
_SAMPLES = "samples.jsonl"


class InferenceResults:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._record = inference.folder / _RECORD
        self._batches = inference.folder / ".batches"

    def check(self, identity: dict[str, Any]) -> None:
        """Refuse an output that holds anything but the work of these same settings."""
        inference = self._inference
        fix = "Choose another `--output`"
        if self._record.exists():
            stored, now = json.loads(self._record.read_bytes())["identity"], redacted(identity)
            if changed := [f"`{key}`" for key in now if stored.get(key, now[key]) != now[key]]:
                problem = f"{inference.output} was begun with another {', '.join(changed)}"
                raise ConfigError(f"{problem}. {fix}, or delete {' and '.join(self._own_paths())}.")
        elif inference.command == "generate" and inference.output.exists():
            raise ConfigError(f"{inference.output} exists, and would be replaced. {fix}, or delete it.")
        elif taken := [name for name in (_METRICS, _SAMPLES, "logging.jsonl") if (inference.folder / name).exists()]:
            raise ConfigError(f"{inference.folder} holds {taken[0]} of something else. {fix}.")

    def begin(self, identity: dict[str, Any]) -> None:
        self.check(identity)
        write_json(self._record, {"format_version": FORMAT_VERSION, "identity": redacted(identity)})
        self._batches.mkdir(exist_ok=True)

    def __iter__(self) -> Iterator[Measured]:
        for path in sorted(self._batches.glob("[0-9]*.json")):
            name, rows_done, metrics, samples = json.loads(path.read_bytes())
            restored = {key: Mean(*value) if isinstance(value, list) else value for key, value in metrics.items()}
            yield Measured(name, rows_done, restored, samples)

    def add(self, number: int, result: Measured) -> None:
        replace_text(self._batches / f"{number:09}.json", [json.dumps(result)])

    def write_evaluation(self, values: LogRow) -> None:
        folder = self._inference.output
        JsonlLog(folder / _SAMPLES).rewrite(sample for result in self for sample in result.labelled_samples())
        write_json(folder / _METRICS, values)

    def write_generation(self) -> str:
        """Return what to tell the user."""
        least, output = self._inference.min_reward, self._inference.output
        sampled = kept = cut_off = 0

        def good_samples() -> Iterator[LogRow]:
            nonlocal sampled, kept, cut_off
            for sample in (sample for result in self for sample in result.samples):
                sampled += 1
                if least is None or (sample["reward"] is not None and sample["reward"] >= least):
                    kept += 1
                    cut_off += sample["truncated"]
                    yield sample

        JsonlLog(output).rewrite(good_samples())
        text = f"Wrote {kept:,} of {sampled:,} completions to {output}."
        if cut_off:
            text += f" {cut_off:,} of them were cut off at `max_completion_length`, and have `truncated: true`."
        return text

    def _own_paths(self) -> list[str]:
        return list(map(str, dict.fromkeys([self._inference.output, self._inference.folder])))
