"""`status` and `report` over several runs."""

import json
import shutil
from collections.abc import Sequence
from os.path import commonpath
from pathlib import Path

from launchers.cli.status import describe, headline, open_status, status_of, watch
from launchers.slurm.job_state import job_states
from launchers.submit.run_lock import Status, current_job
from suite.checkpoint.run_folder import STATUS, read_arguments
from suite.telemetry.differences import differences, names, shortened
from suite.telemetry.display import printable

_MOST_SETTINGS = 4  # columns
_WIDEST = 40  # characters in a setting's cell


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """A sweep's folder stands for the runs in it. Files that a shell's * matched are left out."""
    found: dict[Path, Path] = {}
    for path in [path for path in paths if not path.is_file()] or paths:
        is_run = any((path / name).exists() for name in (STATUS, "logging.jsonl"))
        inside = [] if is_run else sorted(file.parent for file in path.glob(f"*/{STATUS}"))
        found |= {run.resolve(): run for run in inside or [path]}
    return list(found.values())


def show_status(paths: Sequence[Path], as_json: bool, until_the_end: bool) -> None:
    runs = find_runs(paths)
    watching = until_the_end and not as_json
    if len(paths) == 1 and runs == list(paths):
        if watching:
            watch(runs, look=lambda: [status_of(runs[0])], show=lambda found: headline(found[0]))
        status = status_of(runs[0])
        print(json.dumps(status, indent=2) if as_json else describe(status))
    else:
        if watching:
            watch(runs, look=lambda: statuses(runs), show=table)
        found = statuses(runs)
        print(json.dumps(found, indent=2) if as_json else table(found))


def statuses(runs: Sequence[Path]) -> list[Status]:
    """Each with its `run` and the `settings` in which the runs differ. Slurm is asked once."""
    jobs = job_states([job_id for run in runs if (job_id := current_job(open_status(run)))])
    settings = differences({run: read_arguments(run) for run in runs})
    return [
        status_of(run, jobs.get)
        | {"run": str(run), "settings": {key: by_run[run] for key, by_run in settings.items() if run in by_run}}
        for run in runs
    ]


def table(found: Sequence[Status]) -> str:
    by_run = {Path(status["run"]): status for status in found}
    keys = list(dict.fromkeys(key for status in found for key in status["settings"]))
    columns = {
        "run": list(names(list(by_run)).values()),
        "state": [status["state"] for status in found],
        "step": [
            f"{status['step']}/{status['steps']}" if "steps" in status else str(status["step"]) for status in found
        ],
        **{name: [_number(status.get(name)) for status in found] for name in ("reward", "loss")},
        "job": [status["job_id"] or "" for status in found],
    }
    for key in keys[:_MOST_SETTINGS]:
        values = shortened({run: status["settings"].get(key, "") for run, status in by_run.items()}).values()
        columns[key] = [text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..." for text in values]
    cells = [
        [printable(text).replace("\n", " ") for text in (name, *texts)] for name, texts in columns.items() if any(texts)
    ]
    widths = [max(map(len, column)) for column in cells]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)]
    if keys[_MOST_SETTINGS:]:
        lines.append(f"{len(keys) - _MOST_SETTINGS} more settings differ, which `hetsuite report` and --json show.")
    for name, status in zip(columns["run"], found, strict=True):
        if status.get("message"):
            lines.append(printable(f"{name}: {status['message']}"))
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def report(paths: Sequence[Path], output: Path | None) -> Path:
    """One run's own report, or a page that compares several."""
    runs = find_runs(paths)
    if len(runs) == 1:
        from suite.telemetry.report import write_report

        page = write_report(runs[0])
        if not output or output.resolve() == page.resolve():
            return page
        output.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(page, output))
    from suite.telemetry.comparison import write_comparison

    states = {run: status["state"] for run, status in zip(runs, statuses(runs), strict=True)}
    page = output or Path(commonpath([run.absolute().parent for run in runs]), "comparison.html")
    return write_comparison({run: read_arguments(run) for run in runs}, states, page)
