"""Run in vLLM's environment, with config files: each starts an engine, which takes two sets of weights in turn.

Beside each config, samples.json gets what the engine then samples. Each runs in a fork, to share the imports.
"""

import importlib
import json
import multiprocessing
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from suite.controller.preflight import load_checked
from suite.device import rendezvous
from suite.device.device import Device
from suite.device.pager import Pager
from suite.rollout.vllm_engine import import_vllm
from suite.rpc.messages import Load, Request
from suite.weights.pieces import matrix_shape
from suite.worker.rollout_role import VllmRole
from tests.support.sampling import generate


def sample(path):
    config, models = load_checked(path, ())
    device = Device(torch.device("cpu"), gpu=False)
    rendezvous.join_pool(dist.HashStore(), "rollout", 0, 1, device, timedelta(seconds=60))
    prompts = pickle.loads(path.with_name("prompts.pickle").read_bytes())
    images = any(prompt.images for prompt in prompts)
    stop_tokens = (models["policy"].tower.image_token,) if images else ()
    load = Load({"policy": config.model.model}, models["policy"].vocab, None, 2, stop_tokens, images=images)
    role = VllmRole(config, load, device, Pager(device, 1 << 20), config.paging.resolve(colocated=False, gpu=False))
    dtype, own_dtypes = device.dtype(config.model.torch_dtype), models["policy"].own_dtypes
    weights = torch.load(path.with_name("weights.pt"))
    requests = [Request(key, each.prefix, [(key, 0), (key, 1)], 8, each.images) for key, each in enumerate(prompts)]
    for scale in (0.5, 1):
        shapes = role.shapes(everything=True)
        rows = [(name, 0, scale * weights[name].view(matrix_shape(shape))) for name, shape in shapes.items()]
        role.take(((name, 0, x if name in own_dtypes else x.to(dtype)) for name, _, x in rows), everything=True)
        results = generate(role.sampler, requests)
    samples = [
        [sampled.key, each.tokens.tolist(), each.logprobs.tolist()]
        for sampled in results
        for each in sampled.completions
    ]
    path.with_name("samples.json").write_text(json.dumps(samples))


def import_models():
    for module in ("vllm.v1.worker.cpu_worker", "vllm.model_executor.models.qwen3_5", "suite.hosted.trace"):
        importlib.import_module(module)
    # A new process would look at each class of model, which takes as long as all these imports.
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()


if __name__ == "__main__":
    import_vllm("127.0.0.1")
    import_models()
    for name in sys.argv[1:]:
        print(f"--- {name}", flush=True)
        process = multiprocessing.get_context("fork").Process(target=sample, args=(Path(name),))
        process.start()
        process.join()
