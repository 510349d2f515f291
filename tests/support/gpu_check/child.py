"""The process in which checks run. After a failure or a hang it is ended with its workers, and another starts."""

import contextlib
import importlib
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import psutil

CATALOGUE = "tests.support.gpu_check.catalogue"


class Child:
    def __init__(self, simulated):
        self._simulated = simulated
        self._pool = None

    def __enter__(self):
        self._scratch = Path(tempfile.mkdtemp(prefix="gpu-check-"))
        return self

    def __exit__(self, *_):
        self._end()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def survey(self):
        """The machine's description, and the names of each part's checks."""
        try:
            return self._call(400, "survey")
        except ModuleNotFoundError as error:
            fix = "Install it, or bring the .wheels/ that `tools/gpu_check --prepare` fills"
            raise SystemExit(f"This machine lacks `{error.name}`. {fix}.") from None
        except TimeoutError:
            raise SystemExit("torch did not start within 400 s. Does `nvidia-smi` answer?") from None

    def check(self, part, name, timeout):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        started = time.monotonic()
        try:
            result = self._call(timeout, "run", part, name, folder)
        except TimeoutError:
            result = {"verdict": "hung", "reason": f"no result in {timeout:.0f} s"}
        except BrokenProcessPool:
            result = {"verdict": "failed", "reason": "the check's process died"}
        if result["verdict"] in ("failed", "hung"):
            self._end()  # a CUDA error spoils its process for good
            logs = sorted(folder.glob("**/logs/*.log"))
            result["logs"] = {str(log.relative_to(folder)): log.read_text(errors="replace")[-2000:] for log in logs}
        shutil.rmtree(folder, ignore_errors=True)
        return result | {"seconds": round(time.monotonic() - started, 1), "ended": time.strftime("%F %T")}

    def _call(self, timeout, function, *arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process = psutil.Process(self._pool.submit(_start, self._scratch, self._simulated).result())
        return self._pool.submit(_call, CATALOGUE, function, self._simulated, *arguments).result(timeout)

    def _end(self):
        if self._pool is None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):  # then its workers have lost their channel, and end themselves
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._pool.shutdown(wait=False)
        self._pool = None


def _start(scratch, simulated):
    os.environ["HETSUITE_CACHE"] = os.environ["TMPDIR"] = str(scratch)
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Apex,ignore:Transformer Engine")  # Megatron's, on import
    if simulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return os.getpid()


def _call(catalogue, function, *arguments):
    return getattr(importlib.import_module(catalogue), function)(*arguments)
