"""TRL's side of the benchmark, at its fastest settings on a CPU. It prints each step's time and length."""

import ctypes
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
from reward import never_constant


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def mark(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.perf_counter())

    on_train_begin = on_step_end = mark


def main(case: dict[str, Any]) -> None:
    libc = ctypes.CDLL(None)  # the allocator settings of hetsuite's CPU workers
    libc.mallopt(-4, 0)
    libc.mallopt(-1, -1)
    rows = [{"prompt": json.loads(line)["messages"]} for line in Path(case["dataset"]).read_text().splitlines()]
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            activation_checkpointing=False,
            pad_to_multiple_of=None,
            optim="adamw_torch_fused",
            per_device_train_batch_size=case["trl_micro_batch"],
            gradient_accumulation_steps=case["global_batch_size"] // case["trl_micro_batch"],
            learning_rate=case["lr"],
            lr_scheduler_type="constant",
            max_steps=case["train_iters"],
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{key: case[key] for key in ("num_generations", "max_completion_length", "temperature", "beta")},
        )
        data = datasets.Dataset.from_list(rows)
        trainer = trl.GRPOTrainer(case["model"], never_constant, settings, data, callbacks=[stopwatch])
        trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "loss" in row]
    seconds = [stop - start for start, stop in zip(stopwatch.marks, stopwatch.marks[1:], strict=False)]
    print(json.dumps(list(zip(seconds, lengths, strict=True))))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
