"""A two-layer model's counts, with a fault planted in each of its nine norms."""

import json
from pathlib import Path
from unittest import mock

from suite.controller.preflight import load_checked
from tests.support import real_size
from tests.support.cost import meta_gpu
from tests.support.cost.rank import measure

_kept = []
FAULTS = {
    "none": lambda x: None,
    "item": lambda x: x.detach()[0, 0, 0].item(),
    "tolist": lambda x: x.detach()[0, 0].tolist(),
    "launch": lambda x: x.detach() * 2,
    "kept": lambda x: _kept.append(x.new_empty(2**19)),  # 1 MiB
}


def count(folder, fault, *overrides):
    """The train phase of SFT on one sequence of 1024 tokens, at Qwen3-8B's width."""
    meta_gpu.install()
    from suite.engine.pointwise import RMSNorm

    Path(folder, "config.json").write_text(json.dumps(real_size.SHAPES["Qwen/Qwen3-8B"] | {"num_hidden_layers": 2}))
    path = Path(folder, "run.yaml")
    path.write_text(f"model: {folder}\ndataset: org/rows\ngpus: 1\nmax_length: 1025\nmax_tokens_per_microbatch: 1025")
    config, models = load_checked(path, overrides)
    forward = RMSNorm.forward

    def faulty(norm, x, *more):
        FAULTS[fault](x)
        return forward(norm, x, *more)

    with mock.patch.object(RMSNorm, "forward", faulty):
        return measure(config, models, config.pools[0], microbatches=1)["phases"]["train"]
