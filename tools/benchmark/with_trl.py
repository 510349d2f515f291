"""TRL's side, at the fastest settings found for a CPU. A turn is one step."""

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
from reward import never_constant
from turns import wait_for_turn

FASTEST = {
    "use_cpu": True,
    "bf16": False,
    "model_init_kwargs": {"dtype": "float32"},
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,
    "optim": "adamw_torch_fused",
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Turns(transformers.TrainerCallback):
    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        last = state.log_history[-1] if state.log_history else {}
        wait_for_turn(loss=last.get("loss"), length=last.get("completions/mean_length"))


def with_images(folder: str, dataset: Any, processor_kwargs: dict[str, Any]) -> dict[str, Any]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32").requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)
    return {
        "model": model,
        "processing_class": transformers.AutoProcessor.from_pretrained(folder, padding_side="left", **processor_kwargs),
        "train_dataset": dataset.cast_column("images", datasets.List(datasets.Image())),
    }


def main(recipe: str, model: str, rows: str, settings: dict[str, Any], processor_kwargs: Any = None) -> None:
    libc = ctypes.CDLL(None)  # the allocator settings of hetsuite's CPU workers
    libc.mallopt(-4, 0)
    libc.mallopt(-1, -1)
    dataset = datasets.Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines())))
    inputs = {"model": model, "train_dataset": dataset}
    getattr(trl, f"{recipe.upper()}Trainer")(
        **with_images(model, dataset, processor_kwargs) if processor_kwargs else inputs,
        args=getattr(trl, f"{recipe.upper()}Config")(**FASTEST, **settings),
        callbacks=[Turns()],
        **{"reward_funcs": never_constant} if recipe == "grpo" else {},
    ).train()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
