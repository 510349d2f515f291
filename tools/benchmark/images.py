"""The step of the example with images, configs/shapes.yaml, for both sides."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from benchmark.cases import GENERATIONS, Case, Inputs, Row

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.device.flops import pass_flops

CONFIGS = Path(__file__).parents[2] / "configs"
EXAMPLE = yaml.safe_load((CONFIGS / "shapes.yaml").read_text())
CASE = Case(
    "GRPO with images, 4 x 8, up to 12 new tokens",
    "grpo",
    rows=EXAMPLE["global_batch_size"] // GENERATIONS,
    trl_micro_batch=8,
    new_tokens=EXAMPLE["max_completion_length"],
)


class ImageInputs(Inputs):
    """The tower and the projector are frozen on both sides."""

    def rows(self, case: Case, steps: int) -> list[Row]:
        path = CONFIGS / EXAMPLE["dataset"]
        records = itertools.islice(itertools.cycle(map(json.loads, path.read_text().splitlines())), case.rows * steps)
        return [{"prompt": each["messages"], "images": [str(path.with_name(*each["images"]))]} for each in records]

    def for_trl(self, case: Case, rows: list[Row]) -> dict[str, Any]:
        """It puts the image before the text by itself."""
        unmarked = json.loads(json.dumps(rows).replace("<image>", ""))
        return super().for_trl(case, unmarked) | {"processor_kwargs": EXAMPLE["processor_kwargs"]}

    def for_hetsuite(self, case: Case, rows: list[Row], **more: Any) -> str:
        self._config_path = super().for_hetsuite(case, rows, processor_kwargs=EXAMPLE["processor_kwargs"], **more)
        return self._config_path

    def flops(self, case: Case, rows: list[Row], step: int, new_tokens: float | None) -> float:
        """Of sampling and of training, with each image encoded once in each."""
        from suite.controller.inputs import read_inputs
        from suite.controller.preflight import load_checked

        config, models = load_checked(Path(self._config_path), ())
        examples = itertools.islice(read_inputs(config).data.train, step * case.rows, (step + 1) * case.rows)
        length = round(new_tokens or 0)
        tails = [Branch(np.zeros(length, np.int32), np.ones(length, bool))] * GENERATIONS
        groups = [Group(each.group.prefix, tails, images=each.group.images) for each in examples]
        batch = lay_out(groups, share_prefixes=True)
        return sum(pass_flops(models["policy"], batch, True, backward, False) for backward in (True, False))
