"""Whole runs through the real controller and workers, with a record of what was trained on."""

import contextlib
import functools
import gc
import json
import multiprocessing
import multiprocessing.forkserver
import os
import shlex
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import msgspec
import psutil
import torch
import yaml

from launchers.start.local import LocalLauncher, tickets_of
from launchers.submit import run
from suite.client.models import Policy
from suite.controller import training
from suite.controller.control import Control
from suite.controller.preflight import load_checked
from suite.device import device
from suite.rpc.launcher import TICKET
from suite.telemetry.display import Display
from tests.support import tiny

ROOT = Path(__file__).parents[2]
SAMPLE_DATA = Path(os.environ.get("HETSUITE_SAMPLE_DATA") or ROOT.parent / "shared" / "data")  # public files
LR, EPS, DECAY, CLIP = 1e-2, 1e-5, 0.1, 0.5
DEFAULTS = dict(
    torch_dtype="float32", train_iters=2, global_batch_size=8, logging_steps=1, dataset_shuffle=False,
    lr=LR, lr_decay_style="constant", adam_eps=EPS, weight_decay=DECAY, clip_grad=CLIP,
    max_tokens_per_microbatch=48, weight_bucket_mb=0.01, offload_bucket_mb=0.03, stall_timeout=120, max_restarts=0,
)  # fmt: skip
GRPO = dict(
    recipe="grpo", reward_funcs=[f"{ROOT}/tests/support/reward.py:varied"], reward_workers=0, global_batch_size=16,
    num_generations=4, max_completion_length=10, temperature=0.7, beta=0.1, log_completions=True,
)  # fmt: skip


ONLINE = {
    "grpo": GRPO,
    "ppo": {key: GRPO[key] for key in GRPO if key != "beta"}
    | dict(recipe="ppo", global_batch_size=8, num_generations=2),
    "gkd": dict(max_completion_length=10, temperature=0.7, log_completions=True),
}


def layout(tp=1, pp=1, vpp=1, cp=1, ep=1, dp=1, **more):
    return dict(
        tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp, virtual_pipeline_model_parallel_size=vpp,
        context_parallel_size=cp, expert_model_parallel_size=ep, train={"gpus": tp * pp * cp * dp}, **more,
    )  # fmt: skip


def write_config(folder, model, **settings):
    """A config for a tiny model. Rows are generated unless `dataset` is given."""
    folder.mkdir(parents=True, exist_ok=True)
    recipe = settings.get("recipe", "sft")
    values = DEFAULTS | ONLINE.get(recipe, {}) | {"model": model, "output_dir": folder / "run"} | settings
    if "dataset" not in values:
        values["dataset"] = tiny.write_rows(folder / "rows.jsonl", recipe)
    (folder / "config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(values, default=str))))
    return folder / "config.yaml"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def unmeasured(rows):
    """Without what a clock or a gauge gave."""
    words = ("time", "memory", "bytes", "second", "mfu", "idle", "replicas")
    return [{key: value for key, value in row.items() if not any(map(key.count, words))} for row in rows]


@dataclass
class Trace:
    config: object
    folder: Path
    steps: list = field(default_factory=list)  # the groups and targets of each training step
    checkpoint: Path | None = None

    @property
    def rows(self):
        return read_lines(self.config.run.output_dir / "logging.jsonl")

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    @property
    def completions(self):
        return read_lines(self.config.run.output_dir / "completions.jsonl")

    def events(self, worker="train-0"):
        return read_lines(self.folder / f"events-{worker}.jsonl")

    def gradients(self, step, learner="policy"):
        """Every rank's rectangles before the step's first update, as (name, first row, first column, values)."""
        return [part for path in self.folder.glob(f"{learner}-gradients-{step}-*.pt") for part in torch.load(path)]

    def samplers(self, version):
        return [torch.load(path) for path in self.folder.glob(f"sampler-{version}-*.pt")]


def train(folder, model, strict=False, tensors=True, report=False, probes=(), **settings):
    """Run to the end. With `strict`, the workers are under the strict host/device check.

    `probes` are names of modules. Each worker calls their `install(folder)` before it starts.
    """
    config, _ = load_checked(write_config(folder, model, **settings), ())
    trace, original = Trace(config, folder), Policy.train_step

    def recorded(policy, groups, loss, *targets, **options):
        if policy.training and policy.name == "policy":
            trace.steps.append((groups, *targets, None)[:2])
        return original(policy, groups, loss, *targets, **options)

    with (
        forking_launcher(config, folder, strict, tensors, probes) as launcher,
        mock.patch.object(Policy, "train_step", recorded),
        _reporting(report),
    ):
        trace.checkpoint = training.train(config, launcher)
    return trace


@contextlib.contextmanager
def open_run(config, folder):
    """Loaded workers, for calling the verbs by hand."""
    with (
        forking_launcher(config, folder) as launcher,
        training.open_run(config, launcher, Control(), Display(folder / "controller.log"), mock.Mock()) as opened,
    ):
        yield opened[0]


def launch(path, *overrides, report=False, probes=()):
    """`hetsuite run` in a process of its own, which starts at once. Its output goes to output.log beside the config."""
    process = _server().Process(target=_forked_run, args=(path, overrides, report, probes, dict(os.environ)))
    process.start()
    return process


def _forked_run(path, overrides, report, probes, environment):
    os.setsid()
    gc.freeze()  # a collection would copy all the server's pages
    os.environ.update(environment)
    with (path.parent / "output.log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.forkserver._forkserver.ensure_running = lambda: None  # its workers come from the same server
    with run.exit_on_errors(), _reporting(report):
        config, _ = load_checked(path, overrides)
        with forking_launcher(config, path.parent, probes=probes) as launcher:
            run.run(config, launcher)


def _reporting(report):
    return contextlib.nullcontext() if report else mock.patch("suite.telemetry.report.write_report")


@contextlib.contextmanager
def forking_launcher(config, folder, strict=False, tensors=False, probes=()):
    with mock.patch.dict(os.environ, HETSUITE_SPY=_spy_settings(folder, strict, tensors, probes)):
        if device.visible_gpus():  # CUDA does not survive a fork
            yield LocalLauncher(config.pools, [sys.executable, "-m", "tests.support.spy"])
        else:
            yield _Forking(config.pools)


def probed_python(folder, probes):
    """A program to name as `slurm.python`, so that the workers which srun starts install these probes too."""
    settings = shlex.quote(_spy_settings(folder, strict=False, tensors=False, probes=probes))
    python = shlex.quote(sys.executable)
    script = folder / "probed-python"
    script.write_text(
        "#!/bin/sh\n"
        f'export HETSUITE_SPY={settings} PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(ROOT))}\n'
        f'case "$*" in *"-m suite.worker.process") exec {python} -u -P -m tests.support.spy;; esac\n'
        f'exec {python} "$@"\n'
    )
    script.chmod(0o755)
    return script


def _spy_settings(folder, strict, tensors, probes):
    return json.dumps({"folder": str(folder), "strict": strict, "tensors": tensors, "probes": probes})


class _Forking(LocalLauncher):
    """Forks the workers from one process that has the imports done, so that a case takes seconds."""

    def start(self, pool, ticket, ranks):
        environments = (
            {**os.environ, TICKET: msgspec.json.encode(each).decode()} for each in tickets_of(ticket, ranks)
        )
        return [_Child(_server().Process(target=_forked, args=(environment,))) for environment in environments]


class _Child:
    _reading = threading.Lock()  # starting one reads the status of all the others

    def __init__(self, process):
        with self._reading:
            process.start()
        self._process, self.pid = process, process.pid

    def poll(self):
        """The status comes through the server, a moment after the death."""
        with self._reading:
            if not psutil.pid_exists(self.pid):
                self._process.join(60)
            return self._process.exitcode


def _forked(environment):
    from tests.support import spy

    spy.forked(environment)


@functools.cache
def _server():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    context = multiprocessing.get_context("forkserver")
    always = ["tests.support.spy", "suite.engine.roles", "suite.losses.catalogue", __name__]
    hosted = ["suite.engine.hosted_chunk", "suite.hosted.published", "suite.rollout.hosted_network"]
    context.set_forkserver_preload(always + hosted)
    return context
