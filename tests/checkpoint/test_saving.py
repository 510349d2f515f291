import os
import time

import pytest
import torch

from launchers.slurm.job_state import _seconds_left
from suite.controller.control import TIME_LIMIT, Control
from suite.controller.save_policy import SavePolicy
from suite.device.device import Device
from suite.weights import background
from suite.weights.staging import Staging, with_own_storage
from tests.support.chaos import finish, logged_step
from tests.support.commands import until
from tests.support.harness import launch, train, write_config


@pytest.mark.slow
def test_steps_go_on_while_a_checkpoint_is_written_and_do_not_leak_into_it(tmp_path, tiny_model, monkeypatch):
    settings = dict(train={"gpus": 2}, save_steps=2, train_iters=4)
    plain = train(tmp_path / "plain", tiny_model(), tensors=False, async_save=False, **settings).config.run.output_dir
    (gate := tmp_path / "slow-disk").touch()
    monkeypatch.setenv("HETSUITE_SPY_DISK_GATE", str(gate))
    process, run = launch(write_config(tmp_path, tiny_model(), **settings)), tmp_path / "run"
    until(lambda: logged_step(run) == 4 or not process.is_alive())
    assert [path.name for path in run.glob("*checkpoint*")] == [".checkpoint-2.partial"]
    gate.unlink()
    finish(process, tmp_path)
    for pattern in ("checkpoint-2/*.safetensors", "checkpoint-2/optimizer/*.distcp"):
        stored = [[path.read_bytes() for path in sorted(folder.glob(pattern))] for folder in (run, plain)]
        assert stored[0] and stored[0] == stored[1]


def test_a_rank_without_room_writes_at_once(tmp_path):
    assert 0 < background.host_room() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    staging = Staging(Device(torch.device("cpu"), gpu=False))
    writes = background.Writes(tmp_path, overlap=True, staging=staging, room=1000)
    assert [writes.can_hold(size) for size in (499, 500)] == [True, False]
    list(staging.copy(torch.zeros(10, 10)))
    assert [writes.can_hold(size) for size in (299, 300)] == [True, False]


def test_a_view_gets_a_storage_of_its_own_size_without_a_copy():
    view = torch.arange(100.0)[10:22].view(3, 4)
    own = with_own_storage(view)
    assert own.data_ptr() == view.data_ptr() and own.untyped_storage().nbytes() == view.nbytes
    del view
    assert torch.equal(own, torch.arange(10.0, 22).view(3, 4))


@pytest.mark.parametrize(("left", "timed", "saves", "stops"), [(300, 10, 0, 0), (180, 10, 1, 1), (300, None, 1, 0)])
def test_a_run_stops_when_another_step_and_a_save_would_not_fit(monkeypatch, left, timed, saves, stops):
    """A step takes 100 s and a save 10 s. A save that was never timed is tried in good time."""
    control, now = Control(), 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    save_policy = SavePolicy(save_minutes=30, control=control, start_seconds=70)
    now, control.deadline = 100, 100 + left
    assert save_policy.wants_save(timed) == saves
    now += 10
    assert save_policy.saved(10) == (TIME_LIMIT if stops else None)


def test_slurms_times_are_read():
    texts = "0:59", "12:34", "1:00:00", "2-00:00:01", "INVALID", "UNLIMITED", "NOT_SET"
    assert list(map(_seconds_left, texts)) == [59, 754, 3600, 172801, 0, None, None]
