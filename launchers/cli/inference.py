"""`hetsuite eval` and `hetsuite generate`."""

from collections.abc import Sequence
from pathlib import Path

from launchers.cli.terminal import outlast_readers, say
from suite.common.errors import ConfigError
from suite.config.inference import Inference
from suite.controller.preflight import load_checked


def run_or_submit(
    inference: Inference, path: Path, overrides: Sequence[str], site: str | None, submit: bool, after: Sequence[Path]
) -> None:
    if inference.command == "generate" and (inference.output.suffix != ".jsonl" or inference.output.is_dir()):
        raise ConfigError(f"`--output {inference.output}` must name a file that ends in .jsonl.")
    if after and not submit:
        raise ConfigError("`--after` is for a queued job. Add `--submit`.")
    config, _ = load_checked(path, overrides, site, inference)
    if submit:
        from launchers.cli.runs import find_runs
        from launchers.submit import executor

        say(executor.submit(config, find_runs(list(after))))
    else:
        from launchers.submit.run import run

        outlast_readers()
        run(config)
