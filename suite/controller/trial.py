"""A user's method on one batch of the real rows, with made-up samples and outputs, before a job queues."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import sys
from collections.abc import Iterator

import torch

from suite import recipes
from suite.client import driver
from suite.client.run import Run
from suite.common.errors import ConfigError, RunError
from suite.config.config import Config
from suite.controller.assembly import assemble
from suite.controller.inputs import Inputs, read_inputs
from suite.controller.made_up import MadeUpSampling, MadeUpWorkers
from suite.methods.method import Method
from suite.methods.rows import Rows
from suite.weights.folder import METHOD_STATE


def try_method(config: Config) -> list[str]:
    """Return notices. Call it in a process of its own, since it runs the user's code."""
    sys.breakpointhook = lambda *_, **__: None
    torch.manual_seed(0)
    inputs = read_inputs(config, weights=False)
    rows, workers = Rows(inputs.data.train), MadeUpWorkers(config)
    try:
        method = Method(config, rows)
        _one_batch(config, inputs, method, workers)
        if method.curriculum:
            resumed = Method(config, rows)
            resumed.restore(method.files[METHOD_STATE])
            assert resumed.curriculum
            method.curriculum.check_restored(resumed.curriculum)
    except RunError as error:
        raise ConfigError(f"on a made-up batch, {error}") from None
    return list(_notices(method, workers))


def _one_batch(config: Config, inputs: Inputs, method: Method, workers: MadeUpWorkers) -> None:
    data, settings, order = inputs.data, config.algorithm, config.order(len(inputs.data.train))
    steps = range(1, min(settings.steps_per_batch, order.steps) + 1)
    rows = ([data.train[index] for index in order.indices(step)] for step in steps)
    with assemble(config, workers, None, inputs, None, method, done=0, total=order.steps) as run:
        run = _with_made_up_samples(run, config)
        if len(data.validation) and config.run.eval_iters:
            batch = list(itertools.islice(data.validation, config.rows_per_step))
            list(driver.validate(recipes.recipe_of(config, training=False), run, settings, [batch]))
        training = driver.train(recipes.recipe_of(config, training=True), run, settings, rows)
        for _ in steps:
            next(training)


def _with_made_up_samples(run: Run, config: Config) -> Run:
    if not run._feed.sampling:
        return run
    names = list(config.rewards.names) if config.rewards else []
    if config.sampling and (config.sampling.environment or config.sampling.agent):
        names.append("agent" if config.sampling.agent else "environment")
    if "reward" in config.models:
        names.append("reward_model")
    sampling = MadeUpSampling(**vars(run._feed.sampling), reward_names=names)
    schedule = run._feed.schedule._replace(batches_ahead=0, partial=False)
    return dataclasses.replace(run, _feed=dataclasses.replace(run._feed, sampling=sampling, schedule=schedule))


def _notices(method: Method, workers: MadeUpWorkers) -> Iterator[str]:
    if (hook := method.hooks.get("policy_loss")) and hook.name not in workers.losses:
        yield f"The recipe did not use {hook.name}. It applies to a loss that is passed through `run.policy_loss`."
    for name, depends_on_packing in workers.losses.items():
        if depends_on_packing:
            problem = f"{name} is random, or mixes the values of different prompts"
            yield f"{problem}. It sees one microbatch at a time, so its result will depend on the layout."


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            notices = try_method(Config.model_validate_json(sys.stdin.read()))
    except ConfigError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(2)
    print(json.dumps(notices), flush=True)
    os._exit(0)  # without waiting for threads that the method started
