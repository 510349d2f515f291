"""One decoding step of the built-in sampler, with as many rows as its cache admits."""

from unittest import mock

import numpy as np
import torch

from suite.device.device import Device
from suite.memory.workload import Workload
from suite.rollout.sampler import Sampler, build_network
from suite.rpc.messages import Completion, Request
from tests.support.cost import meta_gpu

GPU_BYTES = 78 * 2**30  # what an H100 has beside CUDA's own


def measure(config, model, length):
    """Each of the config's longest prompts has a group of completions, which have `length` tokens so far."""
    gpu = meta_gpu.install()
    work, group = Workload.of(config, model), config.algorithm.samples_per_row
    so_far = Completion(np.ones(length, np.int32), np.zeros(length, np.float32), True, None, paused=True)
    requests = [
        Request(
            key,
            np.full(work.prompt, key, np.int32),
            [(key, n) for n in range(group)],
            work.completion,
            drawn=[so_far] * group,
        )
        for key in range(work.sequences // group)
    ]
    with gpu, mock.patch.object(Device, "free_memory", lambda _: GPU_BYTES - gpu.ledger.live):
        network = build_network(model, None, torch.bfloat16, Device.select(None))
        sampler = Sampler(network, config.sampling, (), seed=0)
        sampler.add(requests)
        sampler.step()
        gpu.ledger.reset()
        sampler.step()
        calls = {(kind, name): tally.calls for (_, kind, name), tally in gpu.ledger.work.items()}
        return {
            "rows": len(sampler._running),
            "kernels": sum(count for (kind, _), count in calls.items() if kind not in ("copies", "host waits")),
            "host waits": sum(count for (kind, _), count in calls.items() if kind == "host waits"),
            "calls": {" ".join(key): count for key, count in calls.items()},
        }
