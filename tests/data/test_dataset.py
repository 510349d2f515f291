"""Sources, sampling, the split and the cache."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from pydantic import ValidationError

from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.controller.preflight import load_checked
from suite.data.check import check_sources, count_rows
from suite.data.examples import ExampleMaker
from tests.support.harness import write_config


def numbered(count, start=0):
    return [{"query": f"q{i}", "response": "a", "n": i} for i in range(start, start + count)]


def numbers(dataset):
    return [example.columns["n"] for example in dataset]


def test_paths_become_absolute_once_and_hub_names_stay(tmp_path, monkeypatch, write):
    write([], "odd#1:x.jsonl")
    write([], "data/a.jsonl")
    monkeypatch.chdir(tmp_path)
    local = ["a.jsonl#5", "data", "data/typo", "odd#1:x.jsonl", "nowhere/a.csv"]
    settings = DataSettings(dataset=[*local, "org/name:main#7"], chat_template="t.jinja")
    assert settings.dataset == (*(f"{tmp_path}/{name}" for name in local), "org/name:main#7")
    assert settings.chat_template == f"{tmp_path}/t.jinja"
    monkeypatch.chdir(tmp_path / "data")
    assert DataSettings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset": ""},
        {"dataset": "a.jsonl#0"},
        {"dataset": "a.jsonl#ten"},
        {"columns": {"a": "query", "b": "query"}},
        {"chat_template": "qwen"},
        {"chat_template_kwargs": {"tokenize": True}},
    ],
)
def test_bad_settings_are_refused(keys):
    with pytest.raises(ValidationError):
        DataSettings(**{"dataset": "a.jsonl"} | keys)


def test_training_needs_a_source(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match="`dataset` is empty"):
        load_checked(write_config(tmp_path, tiny_model(), dataset=[]), ())


def test_sources_follow_each_other_in_file_order(load, write, tmp_path):
    write(numbered(2, 2), "parts/b.jsonl")
    write(numbered(2), "parts/a.jsonl")
    write("notes", "parts/README.txt")
    train = load((str(tmp_path / "parts"), write(numbered(1, 4)), f"{tmp_path}/parts/a*"), "prompt").train
    assert numbers(train) == [0, 1, 2, 3, 4, 0, 1]
    assert (train[3].source, train[-1].columns["n"]) == (f"{tmp_path}/parts/b.jsonl:2", 1)
    with pytest.raises(IndexError):
        train[7]


def test_a_folders_test_files_are_not_trained_on(load, write, tmp_path):
    write(numbered(2), "set/train.jsonl")
    write(numbered(1, 2), "set/test.jsonl")
    data = load(str(tmp_path / "set"), "prompt", val_dataset=str(tmp_path / "set"))
    assert (numbers(data.train), numbers(data.validation)) == ([0, 1], [2])
    assert "test.jsonl" in data.notices[0]


def test_a_hub_layout_gives_subsets_and_splits(load, write, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files = [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    configs = [{"config_name": "main", "data_files": files}, {"config_name": "other", "data_files": "b.jsonl"}]
    write(f"---\nconfigs: {json.dumps(configs)}\n---\n", "hub/README.md")
    turns = [[{"role": "user", "content": "q"}], [{"role": "user", "content": [{"type": "text", "text": "q"}]}]]
    write([{"messages": turns[n % 2], "n": n} for n in range(3)], "hub/a.jsonl")
    write([{"messages": turns[0], "n": 3}], "hub/b.jsonl")
    data = load(f"{tmp_path}/hub:main", "prompt", val_dataset=f"{tmp_path}/hub:main")
    assert (numbers(data.train), numbers(data.validation)) == ([0, 1, 2], [3])
    assert (data.train[1].source, data.train[1].prompt) == (f"{tmp_path}/hub:main[train]:2", turns[0])
    assert numbers(load(f"{tmp_path}/hub:other", "prompt").train) == [3]
    assert numbers(load(f"{tmp_path}/hub:main:test", "prompt").train) == [3]
    with pytest.raises(ConfigError, match="hub:typo cannot be loaded.*main"):
        load(f"{tmp_path}/hub:typo")


def test_a_sample_is_seeded_and_in_file_order(load, write):
    spec = write(numbered(50)) + "#5"
    first, again, other = (numbers(load(spec, "prompt", seed=seed).train) for seed in (1, 1, 2))
    assert first == again == sorted(set(first)) != other
    assert len(first) == 5
    assert numbers(load(spec, "prompt", dataset_shuffle=False).train) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("rows", "sample", "ratio", "expected"),
    [
        (10, "", 0.3, (7, 3)),
        (3, "", 0.01, (2, 1)),
        (1, "", 0.5, (1, 0)),
        (10, "#4", 0.5, (2, 2)),
        (10, "#25", 0.2, (23, 2)),
    ],
)
def test_the_split_is_disjoint_and_as_counted(load, write, rows, sample, ratio, expected):
    spec = write(numbered(rows)) + sample
    data = load(spec, "prompt", split_dataset_ratio=ratio)
    assert (len(data.train), len(data.validation)) == expected
    assert count_rows(DataSettings(dataset=spec, split_dataset_ratio=ratio)) == expected
    repeats = Counter(numbers(data.train))
    assert not set(repeats) & set(numbers(data.validation))
    assert max(repeats.values()) - min(repeats.values()) <= 1


def test_the_cache_is_keyed_by_content_and_keeps_the_notices(load, write, monkeypatch, token_cache):
    rows = [*numbered(2), {"query": "no answer"}]
    first = load(write(rows, "a.jsonl"))
    with monkeypatch.context() as patch:
        patch.setattr(ExampleMaker, "__call__", None)
        copied = load(write(rows, "b.jsonl"), dataset_num_proc=2)
    assert copied.train.fingerprint == first.train.fingerprint
    assert "b.jsonl:3" in copied.notices[0] and copied.train[0].source.endswith("b.jsonl:1")
    assert len(list(token_cache.iterdir())) == 1

    path = write(rows)
    stamp = Path(path).stat().st_mtime_ns
    write([rows[1], rows[0], rows[2]])
    os.utime(path, ns=(stamp, stamp))
    changed = [load(path), load(rows, system="s"), load(rows, family="qwen3"), load(rows, chat_template="plain")]
    assert len({data.train.fingerprint for data in (first, *changed)}) == 5


def test_rows_that_the_first_release_read_otherwise_are_known_by_its_cache(load, token_cache):
    old = load([{"query": "q", "response": "a"}]).train.fingerprint  # its tokens, which lacked the reasoning
    (cache,) = token_cache.iterdir()
    kept = cache.rename(token_cache.parent / "kept")
    rows = [{"query": "q", "response": "a", "reasoning_content": "r"}]
    assert not load(rows).train.was_read_otherwise(old)
    (cache,) = token_cache.iterdir()
    kept.rename(cache.with_suffix(".v4"))
    assert load(rows).train.was_read_otherwise(old)
    assert not load([rows[0] | {"response": "b"}]).train.was_read_otherwise(old)


@pytest.mark.parametrize("keep", [0, 40, -3])
def test_a_cache_file_cut_short_is_written_again(load, token_cache, keep):
    expected = load(numbered(3)).train.fingerprint
    (path,) = token_cache.iterdir()
    path.write_bytes(path.read_bytes()[:keep])
    assert load(numbered(3)).train.fingerprint == expected


def test_examples_are_found_across_batches_of_which_some_are_empty(load, monkeypatch):
    monkeypatch.setattr("suite.data.tokenise._CHUNK_CHARACTERS", 1)
    bad, (first, second) = {"query": "no answer"}, numbered(2)
    data = load([bad, first, bad, bad, second, bad])
    assert [example.source[-2:] for example in data.train] == [":2", ":5"]


def test_an_interrupted_write_leaves_nothing(load, token_cache, monkeypatch):
    def interrupt(example):
        raise KeyboardInterrupt

    monkeypatch.setattr("suite.data.token_cache.to_record", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(numbered(3))
    assert list(token_cache.iterdir()) == []


def test_an_unwritable_cache_names_the_variable(load, write, monkeypatch):
    monkeypatch.setenv("HETSUITE_CACHE", write("", "file"))
    with pytest.raises(ConfigError, match="Set HETSUITE_CACHE"):
        load(numbered(1))


def test_check_reads_the_first_rows_as_the_kind(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write([{"q": 1}, *numbered(1)])
    check_sources(DataSettings(dataset=[path, "org/name"]), "chat")
    for keys, kind, message in [
        ({}, "pair", "no rejected answer.*rows.jsonl:1"),
        ({"strict": True}, "chat", "rows.jsonl:1: it has no prompt"),
        ({"val_dataset": "typo.jsonl"}, "chat", f"typo.jsonl does not exist. Relative paths start from {tmp_path}"),
        ({"chat_template": "typo.jinja"}, "chat", "typo.jinja does not exist"),
        ({"truncation_strategy": "right"}, "prompt", "generation prompt"),
    ]:
        with pytest.raises(ConfigError, match=message):
            check_sources(DataSettings(dataset=path, **keys), kind)


def test_counting_gives_up_where_it_would_be_slow(write):
    assert count_rows(DataSettings(dataset="org/name")) is None
    assert count_rows(DataSettings(dataset=write("a\n" * 2**22, "a.txt"))) is None
    assert count_rows(DataSettings(dataset="org/name#9", val_dataset=write(numbered(3)))) == (9, 3)


def test_check_imports_no_heavy_library(write):
    script = (
        "import sys; from suite.data.check import *;"
        "s = DataSettings(dataset=sys.argv[1]); check_sources(s, 'chat'); count_rows(s);"
        "print(sorted({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write(numbered(1))], text=True) == "[]\n"
