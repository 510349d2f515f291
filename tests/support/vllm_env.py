"""The environment that tools/install_vllm makes, and a launcher that runs in it the pools that host vLLM."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from launchers.start.local import spawn, tickets_of
from tests.support.harness import forking_launcher

VARIABLES = {"PYTHONDONTWRITEBYTECODE": ""}  # its packages are compiled as they are first imported


def vllm_python():
    python = Path(os.environ.get("HETSUITE_VLLM_PYTHON") or f"{sys.prefix}/vllm/bin/python")
    if not python.exists():
        (pytest.fail if os.environ.get("HETSUITE_REQUIRE_VLLM") else pytest.skip)("run tools/install_vllm first")
    return python


@contextlib.contextmanager
def launcher_for(config, folder):
    with forking_launcher(config, folder) as launcher, pytest.MonkeyPatch.context() as patch:
        fork = launcher.start

        def start(pool, ticket, ranks):
            if not any(own.uses_vllm for own in config.samplers_in(pool).values()):
                return fork(pool, ticket, ranks)
            command, variables = [vllm_python(), "-m", "suite.worker.process"], os.environ | VARIABLES
            return [spawn(command, each, 1, variables) for each in tickets_of(ticket, ranks)]

        patch.setattr(launcher, "start", start)
        yield launcher
