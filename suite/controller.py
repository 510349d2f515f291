"""The controller: it starts the workers, reads the data, and hands both to the loop."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from suite.config.config import Config
from suite.config.online import GkdSettings
from suite.data.order import Order
from suite.inputs import Inputs, head_notices, read_inputs
from suite.models.families import read_architecture
from suite.recipes.checkpoints import Checkpoint, Checkpoints, Saver
from suite.recipes.experiment import check_same, experiment
from suite.rewards.scoring import Rewards
from suite.run_folder import check_free, make_folder, write_arguments
from suite.runtime.launcher import Launcher
from suite.runtime.messages import Load, SendHead
from suite.runtime.startup import Startup
from suite.runtime.workers import Workers
from suite.telemetry.display import Display
from suite.telemetry.recorder import Recorder
from suite.weights.folder import OPTIMIZER, Description

if TYPE_CHECKING:
    from suite.recipes.run import Run


def check_inputs(config: Config) -> None:
    """Before a job queues: refuse what the run would refuse, and fill the caches that it will read offline."""
    make_folder(config)
    check_free(config)
    resumed = Checkpoints(config.run.output_dir).latest()
    stored = resumed.record.experiment if resumed else {}
    check_same(config, stored, experiment(config))
    check_same(config, stored, {"rows": read_inputs(config).data.train.fingerprint})


def train(config: Config, launcher: Launcher) -> Path:
    """Run or resume to the last step, and return the last checkpoint."""
    checkpoints = Checkpoints(config.run.output_dir)
    with open_run(config, launcher) as (run, inputs, saver, display, recorder):
        from suite.recipes.loop import Loop, finish

        order = _order(config, len(inputs.data.train), checkpoints.latest())
        if run.policy.version < order.steps:
            steps = range(run.policy.version + 1, order.steps + 1)
            run.batches = ([inputs.data.train[index] for index in order.indices(step)] for step in steps)
            Loop(config, run, order, inputs.data.validation, saver, display, recorder).train()
        else:
            display.say(f"This run has already finished {run.policy.version} steps. Make it longer to go on.")
        return finish(config, checkpoints, display)


@contextlib.contextmanager
def open_run(config: Config, launcher: Launcher) -> Iterator[tuple["Run", Inputs, Saver, Display, Recorder]]:
    """Everything that can refuse the run does so before a model loads or a file of an earlier run changes."""
    logs, identity = make_folder(config), experiment(config)
    if resumed := Checkpoints(config.run.output_dir).latest():
        check_same(config, resumed.record.experiment, identity)
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display(logs / "controller.log"))
        recorder = stack.enter_context(Recorder(config, launcher.job_id, display.say))
        workers = stack.enter_context(Workers(config.pools, launcher, logs, recorder.receive))
        startup = Startup(config, workers)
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
        saver = Saver(config, inputs.models["policy"], _describe(config, inputs, dtype), identity)
        done, total = resumed.progress.step if resumed else 0, _order(config, len(inputs.data.train), resumed).steps
        recorder.begin(read_architecture(inputs.models["policy"]), dtype, done, total)
        yield stack.enter_context(_load(config, workers, inputs, rewards, resumed)), inputs, saver, display, recorder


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
    sent = [workers.send(worker, command) for worker in workers.all]

    from suite.recipes.run import assemble

    workers.wait(sent, "start", limit, "startup_timeout")
    if isinstance(config.algorithm, GkdSettings):
        sent = [workers.send(worker, SendHead()) for worker in workers.of("train", "teacher")]
        workers.wait(sent, "start", limit, "startup_timeout")
    return assemble(config, workers, inputs, rewards, resumed.progress.step if resumed else 0)


def _order(config: Config, rows: int, resumed: Checkpoint | None) -> Order:
    short = resumed.progress.step * config.rows_per_step - resumed.progress.rows if resumed else 0
    return dataclasses.replace(config.order(rows), short=short)
