"""Tracing a model once. Without torch, a child process does it; the result is kept in the user's cache folder."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import msgspec

from suite.common.errors import ConfigError
from suite.common.scratch import user_cache
from suite.models.fields import Fields
from suite.models.traced import TracedArchitecture

TRACER = "suite.hosted.trace"
TIMEOUT = 900  # seconds; on a cold shared file system, importing torch alone can take minutes
_PACKAGE = Path(__file__).parents[1]
_SOURCES = ("hosted/*.py", "models/*.py", "device/*.py", "batch/*.py")  # what a trace depends on


def traced_architecture(fields: Fields) -> TracedArchitecture:
    return _traced(json.dumps(fields, sort_keys=True))


@functools.cache
def _traced(config: str) -> TracedArchitecture:
    key = hashlib.sha256(f"{_versions()} {config}".encode()).hexdigest()
    path = user_cache() / "models" / f"{key[:32]}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=TracedArchitecture)
    in_process = "torch" in sys.modules
    traced = importlib.import_module(TRACER).encoded_trace(config) if in_process else _trace_in_child(config)
    _store(path, traced)
    return msgspec.json.decode(traced, type=TracedArchitecture)


@functools.cache
def _versions() -> str:
    libraries = [importlib.metadata.version(name) for name in ("transformers", "torch")]
    files = sorted(file for pattern in _SOURCES for file in _PACKAGE.glob(pattern))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return " ".join([*libraries, code])


def _trace_in_child(config: str) -> bytes:
    search = os.pathsep.join(filter(None, [str(_PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    # It needs no GPU and no network, and a login node has few cores to spare.
    variables = {"PYTHONPATH": search, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        result, refusal = Path(folder, "result"), Path(folder, "refusal")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", TRACER, str(result), str(refusal)],
                input=config.encode(),
                capture_output=True,
                env=os.environ | variables,
                timeout=TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise ConfigError(f"tracing the model took over {TIMEOUT} s. Try again on a less busy machine.") from None
        if refusal.exists():
            raise ConfigError(refusal.read_text(encoding="utf-8"))
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            problem = f"the process that traces the model ended with status {done.returncode} ({last_line})"
            raise ConfigError(f"{problem}. Check that torch and transformers can be imported on this machine.")
        return result.read_bytes()


def _store(path: Path, traced: bytes) -> None:
    """Several nodes may do this at once. Where the cache cannot be written, each process traces for itself."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(traced)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
