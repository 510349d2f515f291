"""`hetsuite eval` and `hetsuite generate`: a run's config, read for one pass over rows that trains nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from suite.config.entries import Entries, Entry
from suite.config.online import RECIPES
from suite.config.placement import Pool, role_order
from suite.config.settings import Location, Settings
from suite.config.validation import ValidationSettings

_TRAINING_KEYS = ("output_dir", "tuner_type", "max_lag", "partial_rollouts", "sync_ref_model")
_VALIDATION_KEYS = (
    *("val_dataset", "split_dataset_ratio", "eval_iters", "metric_for_best_model", "loss_scale"),
    *ValidationSettings.model_fields,
    "custom_recipe",
)
_GENERATED_AT_ONCE = 256  # completions


class Inference(Settings):
    command: Literal["eval", "generate"]
    output: Location  # a folder for eval, and a file for generate
    min_reward: float | None = None

    @property
    def folder(self) -> Path:
        """It stands in for a run folder. Beside a file it is hidden, so that no data set takes its files for rows."""
        return self.output if self.command == "eval" else self.output.with_name(f".{self.output.name}.run")

    def adapt(self, recipe: str, top: Entries, blocks: dict[str, Entries]) -> str:
        """Change a training run's entries in place. Return the recipe whose validation does the work."""
        given = top | {name: entry for block in blocks.values() for name, entry in block.items()}
        layers = [top, *blocks.values()]
        _remove(layers, _TRAINING_KEYS)
        top["output_dir"] = Entry((), str(self.folder))
        for layer in (top, blocks.get("train", {})):
            if "model" in layer:
                layer["model"] = layer["model"]._replace(value=_merged_if_adapter(layer["model"].value))
        if self.command == "generate":
            recipe = _as_generation(recipe, top, blocks, given)
        else:
            _as_evaluation(top, layers, given)
        if "temperature" in given and given["temperature"].value == 0:  # which only validation allows
            _remove(layers, ["temperature"])
            top.setdefault("eval_temperature", given["temperature"])
        return recipe


def without_trainer(pools: Iterable[Pool]) -> tuple[Pool, ...]:
    """Roles that shared the trainer's GPUs keep them."""
    rest = [pool.model_copy(update={"roles": tuple(role for role in pool.roles if role != "train")}) for pool in pools]
    return tuple(sorted((pool for pool in rest if pool.roles), key=lambda pool: role_order(pool.name)))


def _as_evaluation(top: Entries, layers: list[Entries], given: Entries) -> None:
    if "val_dataset" in given and given["val_dataset"].value:
        _remove(layers, ["dataset", "split_dataset_ratio"])
        top["dataset"] = Entry((), ())
    if "eval_iters" in given and given["eval_iters"].value == 0:
        _remove(layers, ["eval_iters"])


def _as_generation(recipe: str, top: Entries, blocks: dict[str, Entries], given: Entries) -> str:
    """Whatever the recipe, this is GRPO's validation, on the rows of `dataset`."""
    fields = RECIPES[recipe].model_fields
    _remove([top, *blocks.values()], {*fields, *_VALIDATION_KEYS} - {"num_generations", "reward_model"})
    if "reward_model" not in given:
        blocks.pop("teacher", None)
    if "num_generations" not in given:
        top["num_generations"] = Entry((), fields["num_generations"].default if "num_generations" in fields else 1)
    top.setdefault("global_batch_size", Entry((), _GENERATED_AT_ONCE))
    return "grpo"


def _remove(layers: Iterable[Entries], names: Iterable[str]) -> None:
    for layer in layers:
        for name in layer.keys() & set(names):
            del layer[name]


def _merged_if_adapter(model: object) -> object:
    """A LoRA run's checkpoint stands for the merged model beside it."""
    merged = Path(f"{str(model).rstrip('/')}-merged").expanduser()
    return str(merged) if Path(str(model), "adapter_config.json").expanduser().exists() and merged.exists() else model
