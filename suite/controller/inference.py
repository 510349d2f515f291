"""The controller of `hetsuite eval` and `hetsuite generate`: one validation, which can stop and go on."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.checkpoint.checkpoints import Checkpoint
from suite.checkpoint.run_folder import make_folder, write_arguments
from suite.common import debugger
from suite.common.errors import ConfigError, NoReplicas, Stopped, WorkerFault
from suite.config.config import Config
from suite.config.experiment import NAMING_MODELS, experiment, model_key, rates
from suite.config.inference import Inference
from suite.controller.control import Control
from suite.controller.inference_results import InferenceResults
from suite.controller.inputs import Inputs, has_score_head, read_inputs
from suite.controller.processes import Processes
from suite.controller.restarts import Restarts
from suite.controller.resuming import pin_models
from suite.controller.save_policy import SavePolicy
from suite.data.dataset import Dataset
from suite.methods.method import Method
from suite.methods.rows import Rows
from suite.models.identity import identify_all
from suite.plugins.digests import code_digests
from suite.rewards.scoring import Rewards
from suite.rpc.launcher import Launcher
from suite.telemetry.display import Display
from suite.weights.folder import RECORD

if TYPE_CHECKING:
    from suite.controller.validation import Validation

_PROGRESS_SECONDS = 10


def check_inference(config: Config, inference: Inference) -> Config:
    """As `check_inputs` is for a training run."""
    config = pin_models(_with_its_runs_reference(config))
    inputs = read_inputs(config)
    identity = _identity(config, inputs, _sets(config, inference, inputs))
    if not config.stand_ins:
        InferenceResults(inference).check(identity)
    return config


def infer(config: Config, inference: Inference, launcher: Launcher, control: Control) -> Path:
    """Run or resume to the last row, starting the workers again after a fault. Return the output."""
    config = pin_models(_with_its_runs_reference(config))
    restarts = Restarts(config.runtime.max_restarts)
    results = InferenceResults(inference)
    with Display(make_folder(config) / "controller.log") as display:
        debugger.install("controller", debugger.converse)
        while True:
            try:
                with _open(config, inference, launcher, control, display) as (validation, sets):
                    _measure(validation, sets, results, control, display)
                    values = validation.summarise(results)
                break
            except NoReplicas as error:
                raise Stopped(f"Stopped, since {error}. The batches so far are kept.") from None
            except WorkerFault as fault:
                control.after_fault()
                if control.reason:
                    display.record(str(fault))
                    raise Stopped(f"Stopped, since {control.reason}. The batches so far are kept.") from None
                display.say(restarts.admit(fault, control.progress.get("step", 0) + 1))
        if inference.command == "generate":
            display.say(results.write_generation())
        else:
            results.write_evaluation({f"eval_{name}": value for name, value in values.items()})
            display.say(_table(values))
            display.say(f"Wrote metrics.json and samples.jsonl to {inference.output}.")
    return inference.output


@contextlib.contextmanager
def _open(
    config: Config, inference: Inference, launcher: Launcher, control: Control, display: Display
) -> Iterator[tuple["Validation", dict[str, Dataset]]]:
    control.trained = False
    with contextlib.ExitStack() as stack:
        processes = control.processes = stack.enter_context(Processes(config, launcher, control, display.say, None))
        workers = processes.workers
        rewards = None
        if config.rewards and config.sampling:
            rewards = stack.enter_context(Rewards(config.rewards, config.sampling.max_completion_length, workers.check))
        inputs = read_inputs(config)
        if rewards:
            rewards.expect(inputs.reward_rows, config.reward_keywords)
        method = Method(config, Rows(inputs.data.train))
        sets = _sets(config, inference, inputs)
        for notice in (*config.notices, *inputs.data.notices, *inputs.reward_rows.notices):
            display.say(f"Note: {notice}")

        on_gpu = processes.join()
        dtype = config.model.torch_dtype or ("bfloat16" if on_gpu else "float32")
        InferenceResults(inference).begin(_identity(config, inputs, sets) | {"torch_dtype": dtype})
        write_arguments(config, dtype)
        pools = ", ".join(f"{'+'.join(pool.roles)} on {pool.gpus}" for pool in config.pools)
        display.say(f"{inference.command} with {config.model.model}, {dtype}: {pools}")
        await_models = processes.load(inputs, dtype)

        from suite.controller.assembly import assemble  # these import torch, while the workers load
        from suite.controller.validation import Validation

        await_models()
        run = stack.enter_context(assemble(config, workers, processes.fleets, inputs, rewards, method, done=0, total=1))
        yield Validation(config, run, inputs), sets


def _measure(
    validation: "Validation", sets: dict[str, Dataset], results: InferenceResults, control: Control, display: Display
) -> None:
    """Add the batches that `results` lacks. To the world outside, a row is a step and a batch is a save."""
    done = dict.fromkeys(sets, 0)
    batches = 0
    for result in results:
        done[result.set_name] = result.rows_done
        batches += 1
    total = sum(map(validation.rows_in, sets.values()))
    control.progress |= {"step": sum(done.values()), "steps": total}
    if batches:
        display.say(f"{sum(done.values()):,} of {total:,} rows were done earlier.")
    clock, shown = SavePolicy(save_minutes=0, control=control, start_seconds=0), time.monotonic()
    for name, rows in sets.items():
        for result in validation.measure(name, rows, done[name]):
            results.add(batches, result)
            batches += 1
            done[name] = result.rows_done
            rows_done = sum(done.values())
            control.trained = True
            control.progress |= {"step": rows_done, "saves": control.progress.get("saves", 0) + 1}
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                display.say(f"{rows_done:,} of {total:,} rows")
            if clock.wants_save(0) and (reason := clock.saved(0)) and rows_done < total:
                raise Stopped(f"Stopped after {rows_done:,} of {total:,} rows, since {reason}. They are kept.")


def _sets(config: Config, inference: Inference, inputs: Inputs) -> dict[str, Dataset]:
    if inference.command == "generate":
        if inference.min_reward is not None and not config.reward_count:
            raise ConfigError(f"{config.name}: `--min-reward` needs a reward. Set `reward_funcs`, or leave it out.")
        return {"": inputs.data.train}
    if not len(inputs.data.validation):
        raise ConfigError(f"{config.name}: there are no rows to evaluate. Set `val_dataset`.")
    if config.algorithm.head == "score" and not has_score_head(inputs.models["policy"]):
        raise ConfigError(f"{config.name}: {config.model.model} has no score head to evaluate. Train one first.")
    return inputs.data.validation_sets


def _identity(config: Config, inputs: Inputs, sets: dict[str, Dataset]) -> dict[str, Any]:
    """All that the results depend on. Models, rows and code count by their content."""
    idle = {*rates(config), *NAMING_MODELS}
    identity = {key: value for key, value in experiment(config).items() if key not in idle}
    if config.validation:
        identity |= config.validation.model_dump(include={"eval_temperature", "eval_num_generations"})
    identity |= {model_key(part): dataclasses.asdict(model) for part, model in identify_all(inputs.models).items()}
    identity |= code_digests(spec for _, spec in config.plugins)
    rows = {name: rows.fingerprint for name, rows in sets.items()}
    return identity | {"dataset": rows, "eval_iters": config.run.eval_iters}


def _with_its_runs_reference(config: Config) -> Config:
    """A checkpoint is compared with the reference that it was trained against, not with itself."""
    algorithm, folder = config.algorithm, Path(config.model.model.removesuffix("-merged"))
    if "reference" not in config.models or algorithm.named_reference or not (folder / RECORD).exists():
        return config
    trained = Checkpoint.open(folder).record.experiment
    if trained.get("recipe") != algorithm.recipe:
        return config
    reference = trained.get("ref_model") or trained["model"]
    return config.model_copy(update={"algorithm": algorithm.model_copy(update={"ref_model": reference})})


def _table(values: dict[str, float | None]) -> str:
    lines = []
    for name, value in values.items():
        if value is not None and not name.endswith("_stderr"):
            error = values.get(f"{name}_stderr")
            lines.append(f"  {name:<32} {value:.4g}" + ("" if error is None else f" ± {error:.2g}"))
    return "\n".join(lines)
