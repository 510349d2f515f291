import os
import stat
import tempfile

import pytest

from suite.common.scratch import node_cache


@pytest.fixture(autouse=True)
def usual(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"hetsuite-{os.getuid()}"


def is_private(folder):
    return folder.lstat().st_mode == stat.S_IFDIR | 0o700


def test_runs_share_one_private_folder(usual):
    assert node_cache() == usual and is_private(usual)
    (usual / "kernel").touch()
    usual.chmod(0o775)
    assert node_cache() == usual and is_private(usual) and (usual / "kernel").exists()


@pytest.mark.parametrize("taken_by", ["file", "link"])
def test_what_else_has_the_name_is_left_alone(usual, tmp_path, taken_by):
    usual.touch() if taken_by == "file" else usual.symlink_to(tmp_path)
    before = usual.stat().st_mode
    assert (folder := node_cache()) != usual and is_private(folder)
    assert usual.stat().st_mode == before


def test_another_users_folder_is_not_used(tmp_path, monkeypatch):
    other = os.getuid() + 1
    (theirs := tmp_path / f"hetsuite-{other}").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert (folder := node_cache()) != theirs and is_private(folder)
