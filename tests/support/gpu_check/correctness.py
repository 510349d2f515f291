"""Runs of tiny models, compared with transformers."""

import importlib.util
import os
import sys
from pathlib import Path

import torch

from launchers.start.local import LocalLauncher
from suite.controller import training
from suite.controller.preflight import load_checked
from suite.models.families import read_architecture
from tests.support import harness, parity, tiny
from tests.support.gpu_check.machine import LeftOut

# Two to five times the most that --simulate gives in any family or layout. Its attention rounds less than a GPU's.
BFLOAT16_BOUNDS = {"relative loss": 0.01, "relative gradient": 0.03, "relative update": 0.15, "logprob_gap": 0.015}


def save_model(folder, family, seed=0):
    """With weights that bfloat16 holds exactly, so that a run and its float32 reference start from the same."""
    model = parity.load(tiny.save_model(folder, family, seed, head_dim=32))
    model.bfloat16().float().save_pretrained(folder, max_shard_size="100KB")
    return folder


def within(errors, bounds):
    figures = {name: errors[name] for name in bounds}
    assert all(figures[name] < bounds[name] for name in bounds), f"found {figures}, where the bounds are {bounds}"
    return figures


def in_float32(machine, folder, family="qwen3", **settings):
    trace = machine.train(folder, save_model(folder / "model", family), **settings)
    errors, _ = parity.compare(trace)
    errors["logprob_gap"] = max(trace.column("logprob_gap"), default=0)
    return within(errors, parity.FLOAT32 | {"logprob_gap": 1e-4}) | _placement(machine, settings)


def in_bfloat16(machine, folder, family="qwen3", **settings):
    """A step of GRPO, so that the sampler, the shared prefix and routing replay run on the 16-bit kernels too.

    Its reference is another model. Against itself, the first loss would be zero whatever the kernels gave.
    """
    model = save_model(folder / "model", family)
    sparse = read_architecture(model).experts > 0
    # In bfloat16, experts swap on a near tie, which would hide smaller errors. So the reference is dense, and
    # transformers is given the experts that the sampler chose.
    reference = save_model(folder / "reference", "qwen3" if sparse else family, seed=1)
    step = dict(recipe="grpo", ref_model=reference, torch_dtype="bfloat16", train_iters=1)
    trace = machine.train(folder, model, **step, **settings)

    policy, frozen = parity.load(model), parity.load(reference)
    if sparse:
        parity.replay_experts(policy, trace.steps[0][0])
    errors, trained = parity.compare(trace, lambda policy, _, *more: parity.grpo_loss(policy, frozen, *more), policy)
    (run_loss,) = trace.column("loss")
    assert abs(run_loss) > 0.01, f"a loss of {run_loss} proves nothing"
    errors["relative loss"] = errors["loss"] / abs(run_loss)
    errors["relative update"] = update_error(
        parity.read_weights(model), parity.read_weights(trace.checkpoint), parity.stored(trained)
    )
    (errors["logprob_gap"],) = trace.column("logprob_gap")
    return within(errors, BFLOAT16_BOUNDS) | _placement(machine, settings)


def update_error(before, after, wanted):
    """The length of the update's error, over that of the right update. Weights that did not move give 1."""

    def flat(weights):
        return torch.cat([weights[name].float().flatten() for name in wanted])

    return ((flat(after) - flat(wanted)).norm() / (flat(wanted) - flat(before)).norm()).item()


def distillation(machine, folder, transport):
    """A teacher in its own pool against one beside the trainer."""
    student = save_model(folder / "model", "qwen3")
    common = dict(recipe="gkd", lmbda=0, teacher_model=save_model(folder / "teacher", "llama"), tensors=False)
    placement = dict(teacher={"gpus": 1}, transport=transport)
    apart = machine.train(folder / "apart", student, **placement, **common).column("loss")
    together = machine.train(folder / "together", student, **common).column("loss")
    error = max(abs(one - other) for one, other in zip(together, apart, strict=True))
    return within({"loss": error}, {"loss": parity.FLOAT32["loss"]}) | _placement(machine, placement)


def with_vllm(machine, folder):
    """Three steps at a high rate, so that vLLM's log-probabilities agree only if each update reaches it."""
    settings = dict(recipe="grpo", use_vllm=True, torch_dtype="bfloat16", train_iters=3, stall_timeout=600)
    if machine.gpus:
        if not importlib.util.find_spec("vllm"):
            raise LeftOut("vLLM is not installed")
        settings |= dict(offload_model=True, offload_optimizer=True, sleep_level=1)
    else:
        python = Path(os.environ.get("HETSUITE_VLLM_PYTHON") or f"{sys.prefix}/vllm/bin/python")
        if not python.exists():
            raise LeftOut("vLLM's CPU build is not installed: run tools/install_vllm")
        own = {"python": python, "env": {"PYTHONPATH": str(harness.ROOT)}}  # without .wheels/
        settings |= dict(rollout={"gpus": 1, "slurm": own}, max_cache_tokens=4096)
    if machine.simulated:
        trainer = harness.probed_python(folder, ["tests.support.gpu_branches"])
        settings["train"] = {"gpus": 1, "slurm": {"python": trainer}}
    model = tiny.save_model(folder / "model", "qwen3", head_dim=64, hidden_size=64, num_hidden_layers=2)
    config, _ = load_checked(harness.write_config(folder, model, **settings), ())
    training.train(config, LocalLauncher(config.pools))
    gaps = harness.Trace(config, folder).column("logprob_gap")
    assert len(gaps) == 3, gaps
    build = "CUDA, colocated and sleeping" if machine.gpus else "CPU, in its own pool"
    return within({"logprob_gap": max(gaps)}, {"logprob_gap": 0.05}) | {"vllm": build}


def _placement(machine, settings):
    return {"ranks": "on one device, over gloo"} if machine.shares_a_card(settings) else {}
