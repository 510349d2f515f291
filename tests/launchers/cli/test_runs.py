"""Sweeps' configs, and `status` and `report` over several runs."""

import html
import json
import re

import pytest

from launchers.cli import runs
from launchers.submit.sweep import sweep_configs
from suite.checkpoint.run_folder import write_arguments
from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog
from suite.telemetry import charts
from tests.support.harness import write_config


@pytest.fixture
def sweep(tmp_path, tiny_model):
    path = write_config(tmp_path, tiny_model())
    return lambda *sweeps: sweep_configs(path, ["seed=7"], None, sweeps)


def test_values_may_be_lists_texts_and_paths(sweep, tmp_path):
    configs = sweep("wandb_tags=[a, b], c", "system='x, y/z',x y z,it's", "train.gpus=2")
    assert [(each.tracking.wandb_tags, each.data.system) for each in configs] == [
        (tags, system) for tags in (("a", "b"), ("c",)) for system in ("x, y/z", "x y z", "it's")
    ]
    assert configs[0].run.output_dir == tmp_path / "run" / "wandb_tags=a-b,system=1-x-y-z,train.gpus=2"
    assert len({each.run.output_dir for each in configs}) == 6
    assert {(each.run.seed, each.pools[0].gpus, each.tracking.wandb_group) for each in configs} == {(7, 2, "run")}


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["lr"], "Write KEY=VALUE,VALUE"),
        (["lr=1,,2"], "Write KEY=VALUE,VALUE"),
        (["lr=1,1"], "repeats `lr`"),
        (["lr=1", "lr=2"], "repeats `lr`"),
        (["output_dir=a,b"], "cannot be swept"),
        (["rate=1,2"], "unknown key `rate`"),
    ],
)
def test_a_bad_sweep_is_refused(sweep, sweeps, message):
    with pytest.raises(ConfigError, match=message):
        sweep(*sweeps)


@pytest.fixture
def finished(sweep, tmp_path):
    """Each run has a frozen copy of its own, as after `submit`. The last one failed after its first step."""
    for number, config in enumerate(sweep("lr=0.1,0.2", "seed=1,2")):
        (run := config.run.output_dir).mkdir(parents=True)
        copy = {"chat_template": f"{run}/frozen/20250101-000000-ab_{number}/home/t.jinja"}
        write_arguments(config.model_copy(update={"data": config.data.model_copy(update=copy)}), "float32")
        status = {"state": "failed", "message": "\x1b[2Jwhy"} if number == 3 else {"state": "completed", "steps": 2}
        (run / "status.json").write_text(json.dumps(status | {"step": 2 - number // 3, "loss": number + 0.5}))
        steps = (1,) if number == 3 else (1, 2)
        JsonlLog(run / "logging.jsonl").append({"step": step, "loss": number + 1 / step, "<i>": 1} for step in steps)
    return tmp_path / "run"


def test_status_is_a_table_with_the_settings_that_differ(finished, capsys):
    (finished / "comparison.html").touch()
    runs.show_status(sorted(finished.iterdir()), as_json=False, until_the_end=True)
    assert capsys.readouterr().out.splitlines() == [
        "run            state      step  loss  seed  lr",
        "lr=0.1,seed=1  completed  2/2   0.5   1     0.1",
        "lr=0.1,seed=2  completed  2/2   1.5   2     0.1",
        "lr=0.2,seed=1  completed  2/2   2.5   1     0.2",
        "lr=0.2,seed=2  failed     1     3.5   2     0.2",
        "lr=0.2,seed=2: \\x1b[2Jwhy",
    ]


def test_the_page_averages_over_seeds(finished, monkeypatch):
    drawn, draw = {}, charts.svg
    monkeypatch.setattr(charts, "svg", lambda chart, *rest: draw(drawn.setdefault(chart.title, chart), *rest))
    page = runs.report([finished], None)
    assert page == finished / "comparison.html" and "<i>" not in page.read_text()
    assert drawn["loss"].lines == {"lr=0.1": [(1, 1.5), (2, 1.0)], "lr=0.2": [(1, 3.5), (2, 2.5)]}
    assert drawn["loss"].bands["lr=0.1"] == ([(1, 1), (2, 0.5)], [(1, 2), (2, 1.5)])
    text = " ".join(html.unescape(re.sub("<.*?>", " ", page.read_text())).split())
    assert "Settings Runs loss lr=0.1 2 1 ± 0.71 lr=0.2 2 3.25 ± 1.1" in text and "lr=0.2,seed=2 failed 1 4" in text
