"""Tracing: its cache, its child process and its refusals."""

import json
import os
import subprocess
import sys

import pytest
import torch

from suite.common.errors import ConfigError
from suite.hosted import trace
from suite.models import trace_cache
from suite.models.families import read_architecture
from tests.support import hosted, parity
from tests.support.harness import write_config

PLAN = "import hetsuite, sys; print(hetsuite.plan(sys.argv[1])['model']['parameters'], 'torch' in sys.modules)"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HETSUITE_CACHE", str(tmp_path / "cache"))
    trace_cache._traced.cache_clear()
    return tmp_path / "cache" / "models"


@pytest.fixture
def read(tmp_path):
    """As a new process would."""

    def read(**changes):
        fields = hosted.config("olmo2", num_hidden_layers=2).to_dict() | changes
        (tmp_path / "config.json").write_text(json.dumps(fields))
        trace_cache._traced.cache_clear()
        return read_architecture(tmp_path)

    return read


@pytest.fixture
def traces(monkeypatch, read):
    """The configs that were traced since. One real trace answers them all."""
    answer, calls = trace.encoded_trace(read(vocab_size=80).config), []
    monkeypatch.setattr(trace, "encoded_trace", lambda config: calls.append(config) or answer)
    return calls


def test_a_model_is_traced_once_for_a_config_and_versions(read, traces, monkeypatch):
    assert read() == read() and len(traces) == 1
    read(hidden_size=64)
    assert len(traces) == 2
    monkeypatch.setattr(trace_cache, "_versions", lambda: "newer")
    read()
    assert len(traces) == 3


def test_a_damaged_entry_is_replaced(read, traces, cache):
    whole = read()
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert read() == read() == whole and len(traces) == 2


def test_a_cache_that_cannot_be_written_is_done_without(read, traces, tmp_path, monkeypatch):
    monkeypatch.setenv("HETSUITE_CACHE", str(tmp_path / "config.json"))
    assert read() == read() and len(traces) == 2


def test_tracing_leaves_the_random_state_alone(read):
    before = torch.get_rng_state()
    with torch.no_grad():
        read()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="novel"), "novel"),
        (dict(model_type=None), "model_type"),
        (dict(model_type="novel", auto_map={"AutoConfig": "code.Config"}), "code"),
        (dict(architectures=["OwnForCausalLM"], auto_map={"AutoModel": "code.Own"}), "repository's own code"),
        (dict(architectures=["Olmo2ForTokenClassification"]), "not a causal language model"),
        (dict(model_type="vit"), "causal language model"),
        (dict(hidden_size="big"), "hidden_size"),
        (dict(num_attention_heads=0), "division"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, changes, message, cache):
    with pytest.raises(ConfigError, match=f"config.json: .*{message}"):
        read(**changes)
    assert not cache.exists()


@pytest.mark.slow
def test_plan_needs_no_torch_and_one_child(tmp_path, cache):
    model = hosted.save_model(tmp_path / "model", "gpt_oss", num_hidden_layers=2)
    command = [sys.executable, "-c", PLAN, write_config(tmp_path, model)]
    first = subprocess.run(command, capture_output=True, text=True, timeout=300)
    parameters = sum(weight.numel() for weight in parity.read_weights(model).values())
    assert (first.stdout, first.stderr) == (f"{parameters} False\n", "")

    (tmp_path / "path" / "transformers").mkdir(parents=True)
    (tmp_path / "path" / "transformers" / "__init__.py").write_text("raise ImportError('out of order')")
    broken = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "path"), *sys.path])}
    assert subprocess.run(command, capture_output=True, text=True, timeout=300, env=broken).stdout == first.stdout


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import sys; open(sys.argv[2], 'w').write('no such model')", "^no such model$"),
        ("raise ImportError('no torch')", r"status 1 \(ImportError: no torch\)"),
        ("import time; time.sleep(60)", "took over 2 s"),
    ],
)
def test_a_child_that_fails_says_why(tmp_path, monkeypatch, program, message):
    (tmp_path / "tracer.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trace_cache, "TRACER", "tracer")
    monkeypatch.setattr(trace_cache, "TIMEOUT", 2 if "sleep" in program else 60)
    with pytest.raises(ConfigError, match=message):
        trace_cache._trace_in_child("{}")
