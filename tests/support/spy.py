"""A real worker that also writes down what it holds: gradients before each update, and memory at each verb."""

import contextlib
import importlib
import json
import os
import resource
import threading
import time
from pathlib import Path

import torch

from suite.device import device
from suite.device.rendezvous import Link
from suite.weights.background import Writes
from suite.worker import process
from suite.worker.decoding import Decoding
from suite.worker.role_host import RoleHost
from tests.support.commands import until

if not device.visible_gpus():
    from suite.engine import cpu_shim

    cpu_shim.install()

from suite.engine.trainer import Trainer
from suite.rollout.sampler import Sampler

SETTINGS = "HETSUITE_SPY"


def main():
    settings = json.loads(os.environ[SETTINGS])
    if limit := os.environ.get("HETSUITE_SPY_FILE_LIMIT"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
    for probe in settings["probes"]:
        importlib.import_module(probe).install(Path(settings["folder"]))
    with contextlib.ExitStack() as stack:
        strict = None
        if settings["strict"]:
            from tests.support.strict_device import StrictDevice

            strict = stack.enter_context(StrictDevice())
        _Spy(Path(settings["folder"]), strict, settings["tensors"])
        process.main()


def forked(environment):
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    main()


def _let_other_threads_finish():
    """Gloo's thread drops a collective's tensors a moment after the caller has gone on."""
    own, quiet = str(threading.get_native_id()), 0
    while quiet < 3:
        time.sleep(0.002)
        with contextlib.suppress(OSError):  # a thread has ended
            others = [task for task in Path("/proc/self/task").iterdir() if task.name != own]
            states = [(task / "stat").read_text().rpartition(") ")[2][0] for task in others]
            quiet = 0 if "R" in states else quiet + 1


class _Spy:
    def __init__(self, folder, strict, tensors):
        self.folder, self.strict, self.tensors = folder, strict, tensors
        self._around(RoleHost, "handle", self._handle)
        if gate := os.environ.get("HETSUITE_SPY_DISK_GATE"):
            start = Writes.start
            Writes.start = lambda writes, write: start(
                writes, lambda: (until(lambda: not Path(gate).exists()), write())
            )
        self._around(Link, "start", self._count_sent)
        self._around(Trainer, "update", self._update)
        self._around(Trainer, "backward", lambda *_: self._noting("backward"))
        self._around(Decoding, "generate", self._generate)
        self._around(Sampler, "add", self._add)

    @staticmethod
    def _around(owner, name, context):
        original = getattr(owner, name)

        def method(self, argument, *more):
            with context(self, argument):
                return original(self, argument, *more)

        setattr(owner, name, method)

    @contextlib.contextmanager
    def _handle(self, host, command):
        self.host, self.name = host, f"{host._pool_name}-{host._rank}"
        self.sent = 0
        if self.strict:
            self.strict.reset()
        yield
        asks_for_room = getattr(command, "requests", None) == []
        if hasattr(host, "pager") and not asks_for_room:
            self._note(
                f"after {getattr(command, 'model', '') if hasattr(command, 'loss') else type(command).__name__.lower()}"
            )

    def _count_sent(self, link, tensor):
        self.sent += tensor.nbytes
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _noting(self, moment):
        self._note(moment)
        yield

    def _note(self, moment):
        parts = self.host.pager.parts
        on_gpu, train = self.host._device.gpu, self.host.train
        if self.strict and moment.startswith("after"):
            _let_other_threads_finish()
        event = {
            "moment": moment,
            "sent": self.sent,
            "states": sum(each.nbytes for each in train.teacher_outputs.states.values()) if train else 0,
            "parts": {part.name: part.device_bytes for part in parts},
            "host": [(buffer.data_ptr(), len(buffer)) for part in parts for buffer in part.host],
            "live": torch.cuda.memory_allocated() if on_gpu else self.strict and self.strict.live,
            "peak": self.strict and self.strict.peak,
            "syncs": self.strict and self.strict.syncs.total(),
        }
        with (self.folder / f"events-{self.name}.jsonl").open("a") as file:
            print(json.dumps(event), file=file)

    def _update(self, trainer, step):
        """Elements outside this rank's optimizer shard are not reduced here, so they are left as NaN."""
        if str(step) == os.environ.get("HETSUITE_SPY_FULL_AT"):
            raise torch.OutOfMemoryError("CUDA out of memory")
        until(lambda: not (self.folder / f"hold-update-{step}").exists(), pause=0.01)
        spans, found = {shard.parameter: shard.span for shard in trainer.shards}, []
        for piece in trainer.model.pieces if self.tensors else ():
            if span := spans.get(piece.tensor):
                gradient = torch.full((piece.tensor.numel(),), torch.nan)
                gradient[span.start : span.stop] = piece.tensor.main_grad.view(-1)[span.start : span.stop].cpu()
                found.append((piece.name, piece.rows.start, piece.columns.start, piece.within(gradient)))
        learner = "policy" if trainer is self.host.train.policy.trainer else "critic"
        if not (path := self.folder / f"{learner}-gradients-{step}-{self.name}.pt").exists():
            torch.save(found, path)
        return self._noting("update")

    def _generate(self, _, command):
        self.command = command
        return contextlib.nullcontext()

    def _add(self, sampler, requests):
        if not requests:
            return contextlib.nullcontext()
        if self.tensors and self.command.model == "policy":
            weights = {piece.name: piece.data.cpu() for piece in sampler.network.pieces}
            torch.save(weights, self.folder / f"sampler-{self.command.version}-{self.name}.pt")
        return self._noting("generate")


if __name__ == "__main__":
    main()
