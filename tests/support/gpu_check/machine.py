"""How a check's runs are placed: on a GPU each, all on one GPU, or on a CPU."""

import importlib.metadata
import platform
from dataclasses import dataclass

import torch

from tests.support import harness


class LeftOut(Exception):
    """This machine cannot run the check, for the given reason."""


@dataclass(frozen=True)
class Machine:
    gpus: int
    simulated: bool

    def describe(self):
        devices = f"{self.gpus} x {torch.cuda.get_device_name()}" if self.gpus else "no GPU: CPU ranks"
        libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "megatron-core")}
        return {"devices": devices, "python": platform.python_version()} | libraries

    def shares_a_card(self, settings):
        """A simulation stands for a machine with one GPU."""
        ranks = settings.get("train", {"gpus": 1})["gpus"]
        ranks += sum(settings[role]["gpus"] for role in ("rollout", "teacher") if role in settings)
        return ranks > 1 if self.simulated else 0 < self.gpus < ranks

    def train(self, folder, model, **settings):
        probes = ["tests.support.gpu_branches"] if self.simulated else []
        if self.shares_a_card(settings):
            if settings.setdefault("transport", "gloo") != "gloo":
                raise LeftOut("a link over NCCL needs two GPUs: NCCL refuses two ranks on one")
            probes.append("tests.support.gpu_check.one_card")
        return harness.train(folder, model, probes=probes, **{"stall_timeout": 600} | settings)
