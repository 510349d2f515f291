"""The controller: it starts the workers, reads the data, and hands both to the loop."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from suite.batch.order import RowOrder
from suite.checkpoint.checkpoints import Checkpoint, Checkpoints
from suite.checkpoint.damage import Damaged, Verification
from suite.checkpoint.run_folder import make_folder, write_arguments
from suite.checkpoint.writer import CheckpointWriter, SavedModel
from suite.common import debugger
from suite.common.errors import Stopped, WorkerFault
from suite.config.architectures import config_changes, run_architecture
from suite.config.config import Config
from suite.controller.control import Control
from suite.controller.inputs import Inputs, has_score_head, read_inputs
from suite.controller.processes import Processes
from suite.controller.restarts import Restarts
from suite.controller.resuming import Resumption, pin_models
from suite.controller.run_log import RunLog
from suite.controller.save_policy import SavePolicy
from suite.methods.method import Method
from suite.methods.rows import Rows
from suite.models.architecture import SCORE_HEAD
from suite.rewards.scoring import Rewards
from suite.rpc.launcher import Launcher
from suite.telemetry.display import Display
from suite.telemetry.recorder import Recorder
from suite.weights.folder import OPTIMIZER, Description

if TYPE_CHECKING:
    from suite.controller.loop import LoadedRun


def check_inputs(config: Config) -> Config:
    """Before a job queues: refuse what the run would refuse, and fill the caches that it will read offline.

    Return the config with its models pinned to the commits that are now in those caches.
    """
    config = pin_models(config)
    resumption = Resumption(config, damaged=[])
    inputs = read_inputs(config)
    resumption.check_inputs(inputs.models, inputs.data.train.fingerprint)
    return config


def train(config: Config, launcher: Launcher, control: Control | None = None) -> Path:
    """Run or resume to the last step, starting the workers again after a fault. Return the last checkpoint."""
    control = control or Control()
    config = pin_models(config)
    restarts = Restarts(config.runtime.max_restarts)
    damaged: list[Damaged] = []
    with (
        Display(make_folder(config) / "controller.log") as display,
        Recorder(config, launcher.job_id, display.say) as recorder,
    ):
        debugger.install("controller", debugger.converse)
        try:
            while True:
                try:
                    return _attempt(config, launcher, control, display, recorder, Resumption(config, damaged))
                except Damaged as damage:
                    if any(damage.checkpoint == each.checkpoint for each in damaged):
                        raise
                    display.end_steps()
                    damaged.append(damage)
                except WorkerFault as fault:
                    display.end_steps()
                    control.after_fault()
                    if control.reason:
                        display.record(str(fault))
                        raise Stopped(f"Stopped without saving, since {control.reason}.") from None
                    step = min(control.progress.get("step", 0) + 1, control.progress.get("steps", 1 << 62))
                    text = restarts.admit(fault, step)
                    display.say(text)
                    recorder.event("restart", text.partition("\n")[0])
                    control.progress["restarts"] = restarts.count
        except Stopped as stop:
            recorder.event("stop", str(stop))
            raise
        finally:
            Checkpoints(config.run.output_dir).remove_drafts()


def _attempt(
    config: Config, launcher: Launcher, control: Control, display: Display, recorder: Recorder, resumption: Resumption
) -> Path:
    started = time.monotonic()
    with open_run(config, launcher, control, display, recorder, resumption) as loaded:
        from suite.controller.loop import Loop

        done = loaded.run.policy.version
        control.progress["steps"] = loaded.order.steps
        log = RunLog(config.run, display, recorder, control.progress)
        if done < loaded.order.steps or loaded.owed:
            save_policy = SavePolicy(config.run.save_minutes, control, start_seconds=time.monotonic() - started)
            log.mark_changes(resumption.changes)
            with loaded.writer, contextlib.closing(log):
                Loop(config, loaded, log, save_policy).train()
        else:
            with loaded.writer:  # it does any merge that is missing
                display.say(f"This run has already finished {done} steps. Make it longer to go on.")
        return log.finish(config.best_metric)


@contextlib.contextmanager
def open_run(
    config: Config,
    launcher: Launcher,
    control: Control,
    display: Display,
    recorder: Recorder,
    resumption: Resumption | None = None,
) -> Iterator["LoadedRun"]:
    """Everything that can refuse the run does so before a model loads or a file of an earlier run changes."""
    resumption = resumption or Resumption(config, damaged=[])
    resumed = resumption.checkpoint
    done = control.progress["step"] = resumed.progress.step if resumed else 0
    control.trained = False

    def saved(path: Path) -> None:
        display.record(f"saved {path}")
        control.progress["saves"] = control.progress.get("saves", 0) + 1

    with contextlib.ExitStack() as stack:
        verification = stack.enter_context(contextlib.closing(resumption.verify()))
        processes = control.processes = stack.enter_context(Processes(config, launcher, control, display.say, recorder))
        workers = processes.workers
        rewards = None
        if config.rewards and config.sampling:
            rewards = stack.enter_context(Rewards(config.rewards, config.sampling.max_completion_length, workers.check))
        inputs = read_inputs(config)
        resumption.check_inputs(inputs.models, inputs.data.train.fingerprint)
        stack.enter_context(_blaming_damage(verification, control))
        if rewards:
            rewards.expect(inputs.reward_rows, config.reward_keywords)
        method = Method(config, Rows(inputs.data.train), resumed.path if resumed else None)
        order = _order(config, len(inputs.data.train), resumed)
        for notice in _notices(config, inputs, order.steps, resumed):
            display.say(f"Note: {notice}")

        on_gpu = processes.join()
        dtype = config.model.torch_dtype or ("bfloat16" if on_gpu else "float32")
        resumption.check(torch_dtype=dtype)
        verification.passed(wait=done >= order.steps)  # a finished run has no steps to take meanwhile
        for text in resumption.begin():
            display.say(text)
        write_arguments(config, dtype)
        _announce(config, f"{dtype}; {'GPUs' if on_gpu else 'CPU ranks'}", resumed, display)
        model = SavedModel(inputs.models["policy"], inputs.tokenizer, _describe(config, inputs, dtype))
        writer = CheckpointWriter(config, workers, model, resumption.origin, verification, saved, control.follow_folder)
        recorder.begin(run_architecture(config, model.source), dtype, done, order.steps)
        await_models = processes.load(inputs, dtype, order.steps, resumed.path if resumed else None)

        from suite.controller.assembly import assemble  # these import torch, while the workers load
        from suite.controller.loop import LoadedRun

        await_models()
        run = stack.enter_context(
            assemble(config, workers, processes.fleets, inputs, rewards, method, done, order.steps)
        )
        yield LoadedRun(run, processes, inputs, order, writer, method, resumed.progress.owed if resumed else None)


@contextlib.contextmanager
def _blaming_damage(verification: Verification, control: Control) -> Iterator[None]:
    """A damaged checkpoint can make loading or training fail in any way, before its checksums have been read."""
    try:
        yield
    except Exception:
        verification.passed(wait=not control.reason)
        raise


def _notices(config: Config, inputs: Inputs, steps: int, resumed: Checkpoint | None) -> Iterator[str]:
    yield from config.notices
    yield from inputs.data.notices
    yield from inputs.reward_rows.notices
    if not resumed and config.algorithm.head == "score" and not has_score_head(inputs.models["policy"]):
        yield f"{config.model.model} has no score head ({SCORE_HEAD}), so a new one starts from random weights."
    optimizer = config.optimizer
    if optimizer.lr_decay_style != "constant" and not optimizer.min_lr and steps > (optimizer.lr_decay_iters or steps):
        yield f"After `lr_decay_iters: {optimizer.lr_decay_iters}` the rate is 0. Raise it, or set `min_lr`."
    if config.run.metric_for_best_model and not len(inputs.data.validation):
        yield "`metric_for_best_model` has no effect without `val_dataset` or `split_dataset_ratio`."
    elif config.run.metric_for_best_model and config.run.eval_steps and config.run.eval_steps % config.run.save_steps:
        yield "The best checkpoint is chosen among the saved steps. To let each validation count, set `save_steps` too."


def _announce(config: Config, devices: str, resumed: Checkpoint | None, display: Display) -> None:
    pools = ", ".join(f"{'+'.join(pool.roles)} on {pool.gpus}" for pool in config.pools)
    display.say(f"{config.recipe_name} on {config.model.model}, {devices}: {pools}")
    if resumed:
        fresh = "" if (resumed.path / OPTIMIZER).exists() else ", which has no optimizer state, so that starts afresh"
        display.say(f"Resuming from {resumed.path}{fresh}.")


def _describe(config: Config, inputs: Inputs, dtype: str) -> Description:
    tokenizer, head = inputs.tokenizer, config.algorithm.head
    pad_token = tokenizer.classifier_pad_token_id if head == "score" else tokenizer.pad_token_id
    changes = config_changes(config, inputs.models["policy"])
    return Description(
        head, dtype, list(tokenizer.stop_tokens), pad_token, inputs.max_length, changes, config.data.processor_kwargs
    )


def _order(config: Config, rows: int, resumed: Checkpoint | None) -> RowOrder:
    order = config.order(rows)
    if not resumed:
        return order
    progress = resumed.progress
    return dataclasses.replace(order, done=progress.step, rows_done=progress.rows, overtaken=progress.overtaken)
