import os
import signal
import subprocess
import sys

import psutil
import pytest

from suite.common.errors import RunError
from suite.data import process_map, tokenise


def test_children_give_the_examples_and_notices_of_one_process(load, monkeypatch, tmp_path):
    rows = [{"query": f"q{i}", "response": "a" * (i % 7)} for i in range(60)]
    alone = load(rows)
    monkeypatch.setenv("HETSUITE_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(process_map, "SECONDS_ALONE", 0)
    monkeypatch.setattr(tokenise, "_CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(tokenise.ExampleMaker, "__call__", None)  # only a child can do the work
    before = psutil.Process().children()
    shared = load(rows, dataset_num_proc=2)
    assert (shared.train.fingerprint, shared.notices) == (alone.train.fingerprint, alone.notices)
    assert [example.source for example in shared.train] == [example.source for example in alone.train]
    assert psutil.Process().children() == before


def test_short_work_starts_no_process(monkeypatch):
    monkeypatch.setattr(process_map, "SECONDS_ALONE", 3600)
    assert list(process_map.ordered_map(lambda _: os.getpid(), range(3), 4)) == [os.getpid()] * 3


def test_a_dead_child_is_an_error(monkeypatch):
    monkeypatch.setattr(process_map, "SECONDS_ALONE", 0)
    with pytest.raises(RunError, match="status 3"):
        list(process_map.ordered_map(os._exit, [3, 3], 2))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_its_parent(ending):
    script = (
        "import itertools, time; from suite.data import process_map; process_map.SECONDS_ALONE = 0\n"
        "for _ in process_map.ordered_map(time.sleep, itertools.repeat(0.05), 2): print(flush=True)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.send_signal(ending)
        # The children share the parent's stderr, so it closes only when all have ended.
        _, errors = parent.communicate(timeout=60)
    assert errors.count(b"Traceback") == (ending == signal.SIGINT)
