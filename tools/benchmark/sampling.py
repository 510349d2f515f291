"""The built-in sampler alone, on either path of a model. A turn samples 2 x 8 completions of 32 tokens."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from turns import wait_for_turn

from suite.config.sampling import SamplingSettings
from suite.device.device import Device
from suite.models.families import read_architecture
from suite.models.hub import weight_files
from suite.rollout.sampler import Sampler, build_network
from suite.rpc.messages import Request
from suite.weights.files import WeightFiles

PROMPT, COMPLETION = 64, 32


def main(kind: str, model: str) -> None:
    """`kind` is a value of `model_impl`."""
    architecture = read_architecture(Path(model), traced=kind == "transformers")
    network = build_network(architecture, None, torch.float32, Device.select(None))
    WeightFiles(weight_files(Path(model))).load(network.pieces)
    sampler = Sampler(network, SamplingSettings(), stop_tokens=(), seed=0)
    prompts = np.random.default_rng(0).integers(architecture.vocab, size=(2, PROMPT), dtype=np.int32)
    requests = [Request(key, prompt, [(key, n) for n in range(8)], COMPLETION) for key, prompt in enumerate(prompts)]
    while True:
        wait_for_turn()
        sampler.add(requests)
        while sampler.busy:
            sampler.step()
        sampler.pending.collect()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
