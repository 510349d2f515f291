"""The record and the report, from simulated clusters whose true times are known."""

import errno
import itertools
import json
import re
import threading
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pytest

from suite.common.errors import ConfigError, RunError
from suite.common.json_log import JsonlLog
from suite.common.phases import phase
from suite.telemetry import charts
from suite.telemetry.accounting import UsageAccounting
from suite.telemetry.curves import Chart
from suite.telemetry.report import write_report
from suite.telemetry.usage_record import read_usage
from tests.support.harness import read_lines
from tests.support.simulation import configure, page_text, simulate

APART = dict(train={"gpus": 8}, rollout={"gpus": 8})


def report_of(folder, odd=(), times=(), **settings):
    config = configure(folder, **APART | settings)
    with simulate(config) as cluster:
        cluster.odd = dict(odd)
        for step in range(1, 11):
            cluster.step(step, **dict(times))
    assert not cluster.said
    return page_text(config.run.output_dir)


def test_the_usage_and_the_rows_match_a_hand_calculation(tmp_path):
    text, run = report_of(tmp_path, times={"reward": 1}, train={"gpus": 4}), tmp_path / "run"
    assert read_lines(run / "logging.jsonl")[-1] == pytest.approx(
        {
            "step": 10, "loss": 0.1, "reward": 0.9, "tokens": 8000, "step_time": 9, "tokens_per_second": 888.89,
            "time/generate": 6, "time/reward": 1, "time/train": 2, "time/controller": 0, "mfu": 0.4,
            "idle_share/train": 0.7778, "idle_share/rollout": 0.3333, "generate_memory_gib": 32, "train_memory_gib": 32,
        }
    )  # fmt: skip
    # 12 GPUs for 90 s, of which 4 x 20 s and 8 x 60 s are busy, at 500 W.
    assert "0.300 GPU-hours 48% of them idle 77.8 Wh" in text and "40% MFU" in text
    assert "rollout 0.200 33% idle 66.7 Wh generate 0.133 67% 66.7 Wh 90% 32.0 wait 0.0667 33%" in text
    assert "The train pool is idle for 78% of a step. It mostly waits for the rollout pool to generate." in text
    sample = read_lines(run / "telemetry.jsonl")[8]
    assert [sample[key] for key in ("role", "rank", "node", "phase", "elapsed")] == [
        "train",
        0,
        "node-train-0",
        "train",
        9,
    ]


def test_the_trace_has_a_lane_per_pool_on_one_clock(tmp_path):
    report_of(tmp_path, odd={("rollout", 5): (1.5, {})})
    events = json.loads((tmp_path / "run" / "trace.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    spans = {lane: [e for e in events if e["ph"] == "X" and e["tid"] == pid] for lane, pid in lanes.items()}
    assert [(e["ts"], e["dur"], e["args"]) for e in spans["rollout"]] == [
        (n * 11e6, 9e6, {"rank": 5}) for n in range(10)
    ]
    assert [(e["name"], e["ts"]) for e in spans["train"]] == [("train", n * 11e6 + 9e6) for n in range(10)]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans["controller"]))


@pytest.mark.parametrize(
    ("times", "settings", "advice"),
    [
        # 144 / r + 16 / t is least at r = 12, t = 4.
        (
            {"generate": 18},
            {},
            "Try `train.gpus: 4`, `rollout.gpus: 12`. A step would take about 16.0 s instead of 20.0",
        ),
        ({"generate": 18}, {"tensor_model_parallel_size": 8}, "No other split"),
        ({"generate": 1, "train": 9}, {}, "Try `train.gpus: 12`, `rollout.gpus: 4`."),
        ({"generate": 4, "train": 4}, {}, "No other split"),
        ({"reward": 100}, {}, "No other split"),
    ],
)
def test_a_better_split_is_suggested(tmp_path, times, settings, advice):
    assert advice in report_of(tmp_path, times=times, **settings)


def test_waiting_for_other_threads_is_blamed_on_what_they_do(tmp_path):
    with simulate(configure(tmp_path, **APART)) as cluster:

        def judge():
            with phase("reward"):
                cluster.now += 5

        with cluster.recorder.step(row := {"step": 1}):
            with phase("wait"):
                (thread := threading.Thread(target=judge)).start()
                thread.join()
            cluster.command("train", "train", 2)
    assert (row["time/wait"], row["time/train"], row["step_time"]) == (5, 2, 7) and row["background/reward"] == 5
    assert "The slowest phase is reward: 71% of a step." in page_text(tmp_path / "run")


def test_slow_throttled_and_faulty_ranks_are_named_and_no_others(tmp_path):
    hot = {"sm_clock_mhz": 1200.0, "throttle_reasons": ["heat"], "temperature_celsius": 89.0}
    odd = {("rollout", 3): (1.6, {}), ("train", 6): (1, hot), ("train", 1): (1, {"ecc_uncorrected": 1})}
    text = report_of(tmp_path / "ill", odd)
    assert "rollout rank 3 on node-rollout-0 is slow. In generate it takes 1.6 times as long" in text
    assert (
        "train rank 6 on node-train-0 is throttled. It runs at 1,200 MHz, and its peers at 1,900. Heat in 100%" in text
    )
    assert "train rank 1 on node-train-0 has memory errors. ECC counted 10 uncorrected" in text
    assert text.count(" on node-") == 3
    later_stage = {("train", rank): (1.5, {}) for rank in (6, 7)}
    assert " on node-" not in report_of(tmp_path / "well", later_stage, pipeline_model_parallel_size=4)


def test_a_missing_driver_is_said_once(tmp_path):
    with simulate(configure(tmp_path, **APART)) as cluster:
        cluster.odd = {("train", rank): (1, {"problem": "no driver"}) for rank in range(8)}
        cluster.step(1)
    assert cluster.said == ["Warning: train rank 0 on node-train-0: no driver, so it is not sampled."]
    assert page_text(tmp_path / "run").count("no driver") == 1


def test_text_stays_text_and_secrets_stay_out(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", secret := "0123456789abcdef" * 2)
    text = "</pre><script>alert(1)</script><img src=x> {{ 7*7 }} &amp; \"'"
    folder = tmp_path / "<b>run"
    config = configure(tmp_path, output_dir=str(folder), model=f"<i>{text.replace('/', '')}")
    (folder / "logs").mkdir(parents=True)
    with pytest.raises(RunError), simulate(config, job_id="<u>", pictures=True) as cluster:
        cluster.step(1)
        rows = [
            {"completion": f"{text} \x1b[2J \ud800 {secret}" + "x" * 10**5 * n, "reward": n or None} for n in (0, 1)
        ]
        cluster.recorder.samples(1, [row | {"prompt": [{"role": "user", "content": text}]} for row in rows])
        raise RunError(f"{text} {secret}")

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img", "u", "link") and not {"src", "onerror"} & dict(attributes).keys()

    page, shown = (folder / "report.html").read_text(), page_text(folder)
    Tags().feed(page)
    assert shown.count(text) == 4 and shown.startswith("<b>run failed") and "\\x1b[2J" in shown
    assert "http" not in page.replace("http-equiv", "") and not cluster.said
    assert len(re.sub(r"<svg viewBox.*?</svg>", "", page, flags=re.S)) < 30_000
    assert not [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_the_record_goes_on_over_restarts_kills_and_a_new_placement(tmp_path):
    run = tmp_path / "run"
    with simulate(configure(tmp_path, **APART), job_id="7") as cluster:
        for step in (1, 2, 3):
            cluster.step(step)
        cluster.now += 4
        cluster.recorder.event("restart", "rollout rank 2 died")
        cluster.begin(2)
        cluster.step(3)
        cluster.recorder._write()
        left_by_a_kill = (run / "usage.json").read_bytes()
    (run / "usage.json").write_bytes(left_by_a_kill)
    with (run / "telemetry.jsonl").open("a") as file:
        file.write('{"time": 17')
    first = read_usage(run)
    with simulate(configure(tmp_path, train={"gpus": 2}), done=3, job_id="8") as cluster:
        cluster.step(4)
    record, text = read_usage(run), page_text(run)
    assert [event.kind for event in record.events] == ["restart", "resume", "kill", "resume"] and not cluster.said
    assert (record.run_id, record.job_ids, record.elapsed, record.steps.count) == (first.run_id, ["7", "8"], 44, 1)
    assert {roles: pool.held for roles, pool in record.pools.items()} == {
        "train": 288,
        "rollout": 288,
        "train+rollout": 16,
    }
    assert "rollout rank 2 died" in text and "Going on from step 2 in job 7. Step 3 is taken again." in text
    assert "train+rollout" in (run / "telemetry.jsonl").read_text().splitlines()[-4]


@pytest.mark.parametrize(("changes", "same"), [({}, True), ({"lr": 0.5}, False)])
def test_without_a_checkpoint_only_the_same_experiment_keeps_its_record(tmp_path, changes, same):
    with pytest.raises(KeyboardInterrupt), simulate(configure(tmp_path)) as cluster:
        cluster.step(1)
        raise KeyboardInterrupt
    first = read_usage(tmp_path / "run")
    assert page_text(tmp_path / "run").startswith("run stopped")
    with simulate(configure(tmp_path, **changes)):
        pass
    assert (read_usage(tmp_path / "run").run_id == first.run_id) == same
    assert len(list((tmp_path / "run" / "logs").glob("before-*-usage.json"))) == (not same)


@pytest.mark.parametrize("slow", [False, True])
def test_a_stopped_job_draws_its_charts_unless_that_takes_too_long(tmp_path, monkeypatch, slow):
    released = threading.Event()
    monkeypatch.setattr("suite.telemetry.recorder._HURRIED_SECONDS", 0.01 if slow else 300)
    monkeypatch.setattr("suite.telemetry.charts.svg", lambda *_: released.wait(300 if slow else 0))
    with pytest.raises(KeyboardInterrupt), simulate(configure(tmp_path), pictures=True) as cluster:
        cluster.step(1)
        raise KeyboardInterrupt
    text = page_text(tmp_path / "run")
    released.set()
    assert text.startswith("run stopped") and ("`hetsuite report` adds them" in text) == slow
    assert ("Timeline" in text and "Curves loss" in text) != slow
    assert not (tmp_path / "run" / "images").exists()


def test_charts_ignore_the_users_style_and_take_names_as_text(tmp_path):
    lines, colours = Chart("loss", {r"$\oops$": [(1, 10.0), (2, 30.0)]}), {r"$\oops$": "#2563b8"}
    with matplotlib.rc_context({"text.usetex": True}):
        charts.save_png(lines, colours, tmp_path / "loss.png")
        drawing = charts.svg(lines, colours, "<b>$a$")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert ">&lt;b&gt;$a$</text>" in drawing and ">30</text>" in drawing


def test_a_full_disk_and_a_fault_in_the_accounting_stop_nothing(tmp_path, monkeypatch, caplog):
    def full(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with simulate(configure(tmp_path)) as cluster:
        cluster.step(1)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", full)
            patch.setattr(UsageAccounting, "end_step", lambda *_: 1 / 0)
            for step in (2, 3):
                assert cluster.step(step)["step_time"] == 8
                cluster.recorder.event("restart", "which is written at once")
        cluster.step(4)
    assert [row["step"] for row in cluster.log] == [1, 2, 3, 4] and caplog.text.count("logging.jsonl (No space") == 1
    for reason in ("ZeroDivisionError", "No space left"):
        assert any(reason in line for line in cluster.said)
    assert len(set(cluster.said)) == len(cluster.said) and page_text(tmp_path / "run").startswith("run completed")


@pytest.mark.parametrize(
    ("stored", "reason"), [(None, "has no usage.json"), ("{", "is damaged"), ('{"format_version": 9}', "has format 9")]
)
def test_without_a_usable_record_the_report_has_the_curves(tmp_path, stored, reason):
    with pytest.raises(ConfigError, match="is not a run folder"):
        write_report(tmp_path)
    (tmp_path / "logging.jsonl").write_text('{"step": 1, "loss": 2.0, "kl": null, "reward": 0}\n{"step": 2, "lo')
    if stored:
        (tmp_path / "usage.json").write_text(stored)
    write_report(tmp_path, pictures=False)
    assert (
        reason in (text := page_text(tmp_path))
        and "Curves loss" in text
        and "Always 0: reward." in text
        and "kl" not in text
    )


def test_every_metric_is_shown_by_task_and_by_validation_set(tmp_path):
    training = {"loss": 2.0, "method/odd": 3, "rewards/f": 0.5, "tasks/org/sums/rewards/f": 0.25, "time/train": 1.0}
    pooled = {"reward": 0.5, "rewards/reward": 0.5, "pass@2": 0.75, "pass@2_stderr": 0.125, "tasks/<b>/pass@2": 0.0625}
    validation = {f"eval_{name}": value for name, value in pooled.items()} | {"eval_time": 9.0}
    validation |= {f"eval_aime/{name}": value / 2 for name, value in pooled.items()}
    JsonlLog(tmp_path / "logging.jsonl").append([{"step": 1, **training}, {"step": 1, **validation}])
    write_report(tmp_path, pictures=False)
    captions = re.findall(r"<figcaption>(.*?)</figcaption>", (tmp_path / "report.html").read_text(), re.S)
    assert [" ".join(re.sub("<.*?>", " ", caption).split()) for caption in captions] == [
        *("reward validation aime", "loss", "method/odd", "pass@2 validation aime", "rewards/f"),
        "rewards/reward validation aime",
        *("pass@2, validation &lt;b&gt;", "pass@2, aime &lt;b&gt;", "rewards/f, training org/sums"),
        *("time validation", "time/* train"),
    ]
    table = "Metric all rows aime reward 0.5 0.25 pass@2 0.75 ± 0.12 0.375 ± 0.062 rewards/reward 0.5 0.25"
    assert f"Validation at step 1 {table} <b>: pass@2 0.0625 0.03125" in page_text(tmp_path)


@pytest.mark.slow
def test_files_stay_bounded_over_100000_steps_on_512_gpus(tmp_path):
    """Two ranks report in each step, in turn, and all 512 in every 2,000th."""
    config = configure(
        tmp_path, train={"gpus": 256}, rollout={"gpus": 256}, train_iters=100_000, global_batch_size=2048
    )
    run, limits = config.run.output_dir, {"telemetry.jsonl": 13, "usage.json": 1, "trace.json": 1, "report.html": 1}
    with simulate(config, pictures=True) as cluster:
        for step in range(1, 100_001):
            cluster.step(step, ranks=[step % 256] if step % 2000 else None, logged=step % 50 == 0)
            if step % 500 == 0:
                cluster.recorder.samples(step, [{"prompt": "p" * 9999, "completion": "c" * 9999, "reward": 0}] * 2)
            if step % 5000 == 0:
                for _ in range(20):
                    cluster.recorder._accounting.event("restart", "x" * 1000)
                cluster.recorder._write()
                assert (run / "telemetry.jsonl").stat().st_size < limits["telemetry.jsonl"] * 1e6
    sizes = {name: (run / name).stat().st_size / 1e6 for name in limits}
    print(f"MB: {sizes}")
    assert all(sizes[name] < limit for name, limit in limits.items()) and not cluster.said, (sizes, cluster.said)
    samples, record = read_lines(run / "telemetry.jsonl"), read_usage(run)
    assert len({(row["role"], row["rank"]) for row in samples}) == 512
    assert {row["step"] // 10_000 for row in samples} >= set(range(10))
    assert record.pools["rollout"].seconds["generate"] == pytest.approx(6 * (99_950 + 50 * 256))
    assert sum(stretch.windows for stretch in record.stretches) == 100_001
    assert "100,000 / 100,000 steps" in page_text(run) and record.shown[-1].step == 100_000
