"""The command line. Each command imports what it needs, so that help and refusals come at once."""

import gc
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launchers.cli.terminal import outlast_readers, say
from launchers.submit.run import exit_on_errors

if TYPE_CHECKING:
    from suite.config.config import Config
    from suite.models.architecture import Architecture

app = typer.Typer(
    help="Post-train language models on Megatron-Core, on this machine or as a heterogeneous Slurm job.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as lr=1e-5 or train.gpus=8.")
]
Site = Annotated[str | None, typer.Option(help="A site profile: its name, or a YAML file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's output_dir.")]
RunFolders = Annotated[list[Path], typer.Argument(metavar="RUN...", help="The output_dir of runs, or of a sweep.")]
Submit = Annotated[bool, typer.Option("--submit", help="Queue it with Slurm, and print the job's id.")]
After = Annotated[
    list[Path] | None, typer.Option(metavar="RUN", help="Start when this run has completed. May be repeated.")
]
Restart = Annotated[bool, typer.Option("--restart", help="Start afresh. An earlier run is moved aside, not deleted.")]
ShellCommand = Annotated[str | None, typer.Option("--command", "-c", help="Run this instead of a shell.")]


def checked(
    path: Path, overrides: list[str] | None, site: str | None = None
) -> tuple["Config", dict[str, "Architecture"]]:
    from suite.controller.preflight import load_checked

    return load_checked(path, overrides or [], site)


def _clear(config: "Config") -> None:
    from launchers.submit.restart import clear_folder

    if aside := clear_folder(config):
        print(f"The earlier run is now in {aside}.", file=sys.stderr)


@app.command()
def init(name: Annotated[str | None, typer.Argument()] = None) -> None:
    """List the examples, or copy one into this folder."""
    from launchers.cli.examples import copy_example, examples

    if name is None:
        for example, summary in examples().items():
            print(f"{example:22}{summary}")
        print("\nCopy one with: hetsuite init NAME")
        return
    files = copy_example(name, Path())
    print(f"Wrote {', '.join(map(str, files))}\nNext: hetsuite plan {files[0]}")


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    site: Site = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Check a config; show its placement, batches and batch script."""
    from launchers.submit.plan import describe, make_plan

    planned = make_plan(*checked(config, overrides, site))
    say(json.dumps(planned, indent=2) if as_json else describe(planned))


@app.command()
def data(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many to show.")] = 3,
) -> None:
    """Show rows as the model sees them, with the trained tokens marked."""
    settings, _ = checked(config, overrides)
    from launchers.cli.preview import show
    from suite.controller.inputs import read_inputs

    inputs = read_inputs(settings, weights=False)
    show(inputs.data, inputs.tokenizer, rows)


@app.command()
def run(config: ConfigFile, overrides: Overrides = None, site: Site = None, restart: Restart = False) -> None:
    """Train or resume, in the current Slurm allocation or on this machine."""
    from launchers.submit import run

    outlast_readers()
    settings, _ = checked(config, overrides, site)
    if restart:
        _clear(settings)
    run.run(settings)


@app.command()
def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    site: Site = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the job and return its status. Ctrl-C cancels it.")
    ] = False,
    after: After = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE,...", help="A run for each value. May be repeated.")
    ] = None,
    restart: Restart = False,
) -> None:
    """Queue the run with Slurm, and print the job's id."""
    from launchers.submit.sweep import sweep_configs

    configs = sweep_configs(config, overrides or [], site, sweep) if sweep else [checked(config, overrides, site)[0]]
    from launchers.cli.runs import find_runs
    from launchers.submit import executor

    earlier = find_runs(after or [])
    for settings in configs if restart else ():
        _clear(settings)
    jobs = []
    for settings in [executor.prepared(each, earlier) for each in configs]:  # all are checked before any is queued
        jobs.append((settings, job_id := executor.queue(settings, earlier)))
        say(job_id)
    if wait:
        from launchers.cli.follow import follow

        raise typer.Exit(follow(jobs))


@app.command()
def join(
    run: RunFolder,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as rollout.gpus=4 rollout.slurm.partition=spare."),
    ] = None,
) -> None:
    """Queue further samplers for a live run, and print the job's id. Outside Slurm, sample here until the run ends."""
    from launchers.submit import spare_jobs

    if job_id := spare_jobs.join(run, overrides or []):
        say(job_id)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for metrics.json and samples.jsonl.")],
    overrides: Overrides = None,
    site: Site = None,
    submit: Submit = False,
    after: After = None,
) -> None:
    """Validate `model` as a run would, without training. Run it again to resume."""
    from launchers.cli.inference import run_or_submit
    from suite.config.inference import Inference

    run_or_submit(Inference(command="eval", output=output), config, overrides or [], site, submit, after or [])


@app.command()
def generate(
    config: ConfigFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl file, with a line per completion.")],
    overrides: Overrides = None,
    min_reward: Annotated[float | None, typer.Option(help="Keep only completions with this reward or more.")] = None,
    site: Site = None,
    submit: Submit = False,
    after: After = None,
) -> None:
    """Sample for the rows of `dataset`, into a file that is ready for SFT. Run it again to resume."""
    from launchers.cli.inference import run_or_submit
    from suite.config.inference import Inference

    inference = Inference(command="generate", output=output, min_reward=min_reward)
    run_or_submit(inference, config, overrides or [], site, submit, after or [])


@app.command()
def status(
    paths: RunFolders,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing the step and each pool's phase.")] = False,
) -> None:
    """Show a run's state, step, job and workers; or a table of several."""
    from launchers.cli.runs import show_status

    show_status(paths, as_json, watch)


@app.command()
def logs(
    run: RunFolder,
    role: Annotated[str, typer.Option(help="controller, train, rollout, teacher, judge or slurm.")] = "controller",
    rank: Annotated[int | None, typer.Option(help="By default all of the role's.")] = None,
    lines: Annotated[int | None, typer.Option("--lines", "-n", min=0, help="Only the last ones.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends.")] = False,
) -> None:
    """Show the log of the controller, or of a role's workers."""
    from launchers.cli.logs import show_logs

    show_logs(run, "train" if role == "controller" and rank is not None else role, rank, lines, follow)


@app.command()
def stacks(run: RunFolder) -> None:
    """Show the Python stack of the controller and of every worker."""
    from launchers.cli import remote

    print(remote.stacks(run))


@app.command()
def cancel(
    paths: RunFolders, save: Annotated[bool, typer.Option(help="Finish the step and save first.")] = True
) -> None:
    """Stop runs, or take them out of the queue."""
    from launchers.cli import remote
    from launchers.cli.runs import find_runs

    for run in find_runs(paths):
        print(remote.cancel(run, save))


@app.command()
def doctor(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="Check this file's pools.")] = None,
    overrides: Overrides = None,
    site: Site = None,
) -> None:
    """Check this machine or allocation: driver, compiler, kernels, vLLM, and the groups within and between pools."""
    from launchers.cli.doctor import Doctor
    from launchers.submit.run import interruptible

    with interruptible():
        (Doctor(*checked(config, overrides, site)) if config else Doctor.for_hardware(site)).examine()


@app.command()
def shell(config: ConfigFile, overrides: Overrides = None, site: Site = None, command: ShellCommand = None) -> None:
    """Allocate the run's hardware with salloc, and open a shell in which to `run` it."""
    from launchers.cli import interactive

    settings, _ = checked(config, overrides, site)
    raise typer.Exit(interactive.shell(settings, ["sh", "-c", command] if command else [], site))


@app.command()
def attach(run: RunFolder, role: str = "train", rank: int = 0, command: ShellCommand = None) -> None:
    """Open a shell on a worker's node."""
    from launchers.cli import interactive

    raise typer.Exit(interactive.attach(run, role, rank, ["sh", "-c", command] if command else []))


@app.command()
def report(
    paths: RunFolders,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The page's file.")] = None,
) -> None:
    """Write a run's report.html, or a page that compares several, and print its path."""
    from launchers.cli.runs import report

    say(report(paths, output))


@app.command()
def sync(paths: RunFolders) -> None:
    """Upload to wandb what it lacks of these runs, such as all that was logged offline."""
    from launchers.cli.runs import find_runs
    from suite.checkpoint.run_folder import read_arguments
    from suite.telemetry.sync import sync

    for run in find_runs(paths):
        say(sync(run, read_arguments(run)))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's output_dir, or one checkpoint.")],
    checkpoint: Annotated[str, typer.Option(help="last, best, or a step.")] = "last",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default RUN/export-STEP.")] = None,
) -> None:
    """Write a checkpoint as a plain model, with LoRA merged, and print its folder."""
    from launchers.cli.export import export

    say(export(run, checkpoint, output))


def main() -> None:
    gc.set_threshold(50_000)  # at the default, collections take a good part of the time to import torch
    for name in ("HF_HUB_DISABLE_TELEMETRY", "TRANSFORMERS_NO_ADVISORY_WARNINGS"):
        os.environ.setdefault(name, "1")
    with exit_on_errors():
        app(prog_name="hetsuite")
