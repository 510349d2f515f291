"""Which model a name or a folder stands for."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from suite.models import identity
from suite.models.identity import identify
from tests.support import published
from tests.support.harness import write_config


@pytest.mark.parametrize("sample_bytes", [1 << 26, 1 << 14], ids=["whole", "sampled"])
def test_identity_follows_the_weights_and_not_their_files(tmp_path, tiny_model, monkeypatch, sample_bytes):
    monkeypatch.setattr(identity, "_SAMPLE_BYTES", sample_bytes)
    monkeypatch.setattr(identity, "_SHORTEST_STRETCH", 64)
    original, weights = identify(tiny_model()), published.read_files(tiny_model())
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    assert identify(published.rewrite(folder, weights, transformers_version="9", use_cache=False)) == original

    for name, weight in weights.items():
        last_changed = torch.cat([weight[:-1], weight[-1:] + 1e-3])
        assert (
            original.difference(identify(published.rewrite(folder, weights | {name: last_changed}))) == "other weights"
        )
    assert original.difference(identify(published.rewrite(folder, weights, rms_norm_eps=0.1))) == "another config.json"


_RESOLVE = """
import json, sys
from pathlib import Path
from suite.config.load import load_config
from suite.controller.resuming import pin_models
from suite.models.hub import model_folder

def snapshots(config):
    return {part: model_folder(name).name[0] for part, name in config.models.items()}

queued = pin_models(load_config(Path(sys.argv[1])))
tagged = pin_models(load_config(Path(sys.argv[1]), ["model_revision=v1", "ref_model=org/tiny"]))
Path(sys.argv[2]).write_text("c" * 40)
thawed = type(queued).model_validate_json(queued.model_dump_json())
print(json.dumps([snapshots(pin_models(thawed)), snapshots(tagged)]))
"""


def test_a_queued_run_stays_at_its_commit_when_the_hubs_main_moves(tmp_path, tiny_model, monkeypatch):
    """The new commit has only its config.json in the cache, as after `hetsuite plan`."""
    repository = tmp_path / "hub" / "models--org--tiny"
    for reference, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        shutil.copytree(tiny_model(), repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / reference).write_text(commit)
    (repository / "snapshots" / ("c" * 40)).mkdir()
    shutil.copy(tiny_model() / "config.json", repository / "snapshots" / ("c" * 40))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    path = write_config(tmp_path, "org/tiny", recipe="dpo")
    output = subprocess.check_output([sys.executable, "-c", _RESOLVE, path, repository / "refs" / "main"], timeout=120)
    assert json.loads(output) == [{"policy": "a", "reference": "a"}, {"policy": "b", "reference": "a"}]
