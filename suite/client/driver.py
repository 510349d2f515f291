"""The controller's side of a recipe: taking it through the steps of training, or through one validation."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from suite.batch.groups import Example
from suite.client.feed import ONCE
from suite.client.run import Recipe, Run
from suite.common.errors import RunError
from suite.common.json_log import LogRow
from suite.common.metrics import Mean, Metrics
from suite.methods.hook import metric_logger

Step = tuple[Metrics, list[LogRow]]  # with its completions
TrainedStep = tuple[Metrics, list[LogRow], list[int]]  # and the numbers of the rows that later ones have overtaken


def train(recipe: Recipe, run: Run, settings: Any, rows: Iterable[list[Example]]) -> Iterator[TrainedStep]:
    """`rows` has those of each step, and the caller asks for no more steps than that."""
    method = run._feed.method
    if curriculum := method.curriculum:
        numbered = enumerate(rows, run.policy.version + 1)
        rows = (curriculum.choose(step, count=len(own)) if own else [] for step, own in numbered)
    feed = dataclasses.replace(run._feed, rows=rows)
    results = recipe(dataclasses.replace(run, _feed=feed), settings)
    while True:
        with run.policy._one_step(), run.critic._one_step():
            if (metrics := next(results, None)) is None:
                raise RunError(f"the recipe ended before step {run.step}. {ONCE}")
            if not feed.unlogged:
                raise RunError(f"the recipe yielded step {run.step} without a batch for it. {ONCE}")
            sampling_metrics, completions = feed.unlogged.popleft()
            metrics = {"loss": Mean(0, 0)} | metrics | sampling_metrics | method.end_step(run.step)
        yield metrics, completions, feed.overtaken


def validate(
    recipe: Recipe, run: Run, settings: Any, rows: Iterable[list[Example]], samples_before: int = 0
) -> Iterator[Step]:
    policy, sampling = run.policy._measuring(), run._feed.sampling and run._feed.sampling.for_validation()
    feed = dataclasses.replace(run._feed, policy=policy, sampling=sampling, rows=rows, samples_before=samples_before)
    state = copy.deepcopy(run.state)
    run = dataclasses.replace(run, policy=policy, critic=run.critic._measuring(), state=state, _feed=feed)
    for metrics in recipe(run, settings):
        sampling_metrics, completions = feed.unlogged.popleft() if feed.unlogged else ({}, [])
        yield metrics | sampling_metrics, completions
    yield from feed.unlogged


def users_recipe(run: Run, settings: Any) -> Iterator[Metrics]:
    """The one that `recipe: file.py:name` names."""
    method = run._feed.method
    logged: Metrics = {}
    hook = method.hooks["recipe"]
    offered = {"step": run.step, "args": method.args, "state": run.state, "log_metric": metric_logger(logged)}
    results = hook(run=run, settings=settings, **offered)
    if not isinstance(results, Iterator):
        raise RunError(f"{hook.name} returned {results!r:.200}. It must `yield` each step's metrics.")
    with hook.blamed():
        for result in results:
            metrics = _checked(result or {}, hook.name) | logged
            logged.clear()
            yield metrics


def _checked(result: Any, name: str) -> Metrics:
    """Over the batches of a validation, whole numbers are added and others averaged."""
    if not isinstance(result, Mapping):
        raise RunError(f"{name} yielded {result!r:.200}. Yield a dict of metrics, such as that of `train_step`.")
    metrics: Metrics = {}
    for key, value in result.items():
        is_number = hasattr(value, "__float__") and not getattr(value, "shape", ())
        if key == "step" or not (is_number or isinstance(value, Mean)):
            raise RunError(f"{name} yielded {key!r}: {value!r:.200}. A metric is a number, and is not named step.")
        if isinstance(value, Mean):
            metrics[str(key)] = Mean(float(value.total), float(value.size))
        else:
            metrics[str(key)] = value if type(value) is int else Mean(float(value), 1)
    return metrics
