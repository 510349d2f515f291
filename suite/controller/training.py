"""The controller: it starts the workers, reads the data, and hands both to the loop."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from suite.batch.order import RowOrder
from suite.checkpoint.checkpoints import Checkpoint, Checkpoints
from suite.checkpoint.run_folder import make_folder, write_arguments
from suite.checkpoint.saver import Saver
from suite.common import debugger
from suite.common.errors import Stopped, WorkerFault
from suite.config.config import Config
from suite.config.experiment import check_same, experiment
from suite.controller.control import Control
from suite.controller.inputs import Inputs, head_notices, read_inputs
from suite.controller.restarts import Restarts
from suite.controller.save_policy import SavePolicy
from suite.models.families import read_architecture
from suite.rewards.scoring import Rewards
from suite.rpc.launcher import Launcher
from suite.rpc.messages import Load, SendHead
from suite.rpc.startup import Startup
from suite.rpc.workers import Worker, Workers
from suite.telemetry.display import Display
from suite.telemetry.recorder import Recorder
from suite.weights.folder import OPTIMIZER, Description

if TYPE_CHECKING:
    from suite.client.run import Run


def check_inputs(config: Config) -> None:
    """Before a job queues: refuse what the run would refuse, and fill the caches that it will read offline."""
    resumed = Checkpoints(config.run.output_dir).latest()
    stored = resumed.record.experiment if resumed else {}
    check_same(config, stored, experiment(config))
    check_same(config, stored, {"rows": read_inputs(config).data.train.fingerprint})


def train(config: Config, launcher: Launcher, control: Control | None = None) -> Path:
    """Run or resume to the last step, starting the workers again after a fault. Return the last checkpoint."""
    control, restarts = control or Control(), Restarts(config.runtime.max_restarts)
    with (
        Display(make_folder(config) / "controller.log") as display,
        Recorder(config, launcher.job_id, display.say) as recorder,
    ):
        debugger.install("controller", debugger.converse)
        try:
            while True:
                try:
                    return _attempt(config, launcher, control, display, recorder)
                except WorkerFault as fault:
                    display.end_steps()
                    control.after_fault()
                    if control.reason:
                        display.record(str(fault))
                        raise Stopped(f"Stopped without saving, since {control.reason}.") from None
                    step = min(control.progress.get("step", 0) + 1, control.progress.get("steps", 1 << 62))
                    display.say(text := restarts.admit(fault, step))
                    recorder.event("restart", text.partition("\n")[0])
                    control.progress["restarts"] = restarts.count
        except Stopped as stop:
            recorder.event("stop", str(stop))
            raise
        finally:
            Checkpoints(config.run.output_dir).remove_drafts()


def _attempt(config: Config, launcher: Launcher, control: Control, display: Display, recorder: Recorder) -> Path:
    checkpoints, started = Checkpoints(config.run.output_dir), time.monotonic()
    with open_run(config, launcher, control, display, recorder) as (run, inputs, saver):
        from suite.controller.loop import Loop, finish

        saver.tidy()
        order = _order(config, len(inputs.data.train), checkpoints.latest())
        control.progress |= {"step": run.policy.version, "steps": order.steps}
        if run.policy.version < order.steps:
            steps = range(run.policy.version + 1, order.steps + 1)
            run.batches = ([inputs.data.train[index] for index in order.indices(step)] for step in steps)
            save_policy = SavePolicy(config.run.save_minutes, control, start_seconds=time.monotonic() - started)
            with saver:
                Loop(config, run, order, inputs.data.validation, saver, save_policy, display, recorder).train()
        else:
            display.say(f"This run has already finished {run.policy.version} steps. Make it longer to go on.")
        return finish(config, checkpoints, display)


@contextlib.contextmanager
def open_run(
    config: Config, launcher: Launcher, control: Control, display: Display, recorder: Recorder
) -> Iterator[tuple["Run", Inputs, Saver]]:
    """Everything that can refuse the run does so before a model loads or a file of an earlier run changes."""
    logs, identity = make_folder(config), experiment(config)
    if resumed := Checkpoints(config.run.output_dir).latest():
        check_same(config, resumed.record.experiment, identity)

    def saved(path: Path) -> None:
        display.record(f"saved {path}")
        control.progress["saves"] = control.progress.get("saves", 0) + 1

    done = resumed.progress.step if resumed else 0
    control.progress["step"], control.trained = done, False
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(Workers(config.pools, launcher, logs, recorder.receive, control.signalled))
        control.workers, startup = workers, Startup(config, workers)
        rewards = None
        if config.rewards and config.sampling:
            rewards = stack.enter_context(Rewards(config.rewards, config.sampling.max_completion_length, workers.check))
        inputs = read_inputs(config)
        if rewards:
            rewards.columns = inputs.data.train.columns | inputs.data.validation.columns
        new_head = [] if resumed else head_notices(config, inputs.models["policy"])
        for notice in (*config.notices, *inputs.data.notices, *new_head, *_schedule_notices(config, inputs, resumed)):
            display.say(f"Note: {notice}")
        on_gpu = startup.join()
        dtype = config.model.torch_dtype or ("bfloat16" if on_gpu else "float32")
        identity |= {"rows": inputs.data.train.fingerprint, "torch_dtype": dtype}
        if resumed:
            check_same(config, resumed.record.experiment, identity)
        write_arguments(config, dtype)
        _announce(config, f"{dtype}; {'GPUs' if on_gpu else 'CPU ranks'}", resumed, display)
        source, description = inputs.models["policy"], _describe(config, inputs, dtype)
        saver = Saver(config, workers, inputs.tokenizer, source, description, identity, saved)
        recorder.begin(read_architecture(source), dtype, done, _order(config, len(inputs.data.train), resumed).steps)
        yield stack.enter_context(_load(config, workers, inputs, rewards, resumed)), inputs, saver


def _schedule_notices(config: Config, inputs: Inputs, resumed: Checkpoint | None) -> Iterator[str]:
    optimizer, steps = config.optimizer, _order(config, len(inputs.data.train), resumed).steps
    if optimizer.lr_decay_style != "constant" and not optimizer.min_lr and steps > (optimizer.lr_decay_iters or steps):
        yield f"After `lr_decay_iters: {optimizer.lr_decay_iters}` the rate is 0. Raise it, or set `min_lr`."
    if config.run.metric_for_best_model and not len(inputs.data.validation):
        yield "`metric_for_best_model` has no effect without `val_dataset` or `split_dataset_ratio`."


def _announce(config: Config, devices: str, resumed: Checkpoint | None, display: Display) -> None:
    pools = ", ".join(f"{'+'.join(pool.roles)} on {pool.gpus}" for pool in config.pools)
    display.say(f"{config.algorithm.recipe} on {config.model.model}, {devices}: {pools}")
    if resumed:
        fresh = "" if (resumed.path / OPTIMIZER).exists() else ", which has no optimizer state, so that starts afresh"
        display.say(f"Resuming from {resumed.path}{fresh}.")


def _describe(config: Config, inputs: Inputs, dtype: str) -> Description:
    tokenizer, head = inputs.tokenizer, config.algorithm.head
    pad_token = tokenizer.classifier_pad_token_id if head == "score" else tokenizer.pad_token_id
    return Description(head, dtype, list(tokenizer.stop_tokens), pad_token, inputs.max_length)


def _load(
    config: Config, workers: Workers, inputs: Inputs, rewards: Rewards | None, resumed: Checkpoint | None
) -> contextlib.AbstractContextManager["Run"]:
    models, limit = {name: str(folder) for name, folder in inputs.models.items()}, config.runtime.startup_timeout
    steps, checkpoint = _order(config, len(inputs.data.train), resumed).steps, str(resumed.path) if resumed else None
    command = Load(models, inputs.vocab, checkpoint, steps, inputs.tokenizer.stop_tokens)
    debugged = replace(command, debug=True)
    sent = [workers.send(worker, debugged if _is_debugged(config, worker) else command) for worker in workers.all]

    from suite.client.run import assemble

    workers.wait(sent, "start", limit, "startup_timeout")
    if config.algorithm.needs_teacher_states:
        workers.call(workers.of("train", "teacher"), SendHead(), limit, "startup_timeout")
    return assemble(config, workers, inputs, rewards, resumed.progress.step if resumed else 0)


def _is_debugged(config: Config, worker: Worker) -> bool:
    return config.runtime.debug_worker in [f"{role}-{worker.rank}" for role in worker.pool.roles]


def _order(config: Config, rows: int, resumed: Checkpoint | None) -> RowOrder:
    short = resumed.progress.step * config.rows_per_step - resumed.progress.rows if resumed else 0
    return dataclasses.replace(config.order(rows), short=short)
