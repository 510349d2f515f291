"""The one process of a run that talks to wandb and TensorBoard.

It reads a JSON line `[verb, value]` at a time, and what it prints is shown to the user.
"""

import collections
import contextlib
import importlib
import json
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

from suite.common.json_log import JsonlLog, LogRow, write_json
from suite.common.secrets import redact
from suite.telemetry.completions import thumbnails

SETUP = "HETSUITE_TRACKERS"
FINISH_SECONDS = 40
_CONNECT_SECONDS = 20
_BUFFER_SECONDS = 60  # after which wandb has stored and sent a row
_SYNC = "`hetsuite sync {}` uploads it later."

_decided = threading.Lock()  # taken for good by the first thread that knows whether wandb is online


class WandbRun(msgspec.Struct):
    """The arguments of wandb.init that name a run."""

    id: str
    project: str
    entity: str | None
    name: str
    group: str | None
    tags: list[str] | None

    @classmethod
    def of(cls, arguments: dict[str, Any], run_id: str) -> "WandbRun":
        """From a run's settings, as args.json has them, and wandb's own variables."""
        return cls(
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            project=arguments["wandb_project"] or os.environ.get("WANDB_PROJECT") or "hetsuite",
            entity=arguments["wandb_entity"] or os.environ.get("WANDB_ENTITY"),
            name=arguments["wandb_exp_name"] or os.environ.get("WANDB_NAME") or Path(arguments["output_dir"]).name,
            group=arguments.get("wandb_group") or os.environ.get("WANDB_RUN_GROUP"),
            tags=arguments.get("wandb_tags") or [*filter(None, os.environ.get("WANDB_TAGS", "").split(","))] or None,
        )


class TrackerConfig(msgspec.Struct):
    folder: str
    wanted: list[str]
    run: WandbRun
    config: dict[str, Any]


class Position(msgspec.Struct):
    """How far reporting has come, in logs/trackers.json."""

    run_id: str
    reached: list[str]  # a later job that reaches more sends everything again
    format_version: int = 1
    rows: int = 0  # wandb's own step, which must never go back: it drops a row if it does
    safe_step: int = -1  # up to which even a kill has lost nothing
    run: WandbRun | None = None  # for `hetsuite sync`, which lacks the job's variables


def read_position(folder: Path) -> Position | None:
    try:
        return msgspec.json.decode((folder / "logs" / "trackers.json").read_bytes(), type=Position)
    except (OSError, msgspec.MsgspecError):
        return None


class Wandb:
    def __init__(self, setup: TrackerConfig, init_seconds: float) -> None:
        folder = Path(setup.folder)
        # A table's files are staged in the run folder, where another machine finds them.
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            os.environ.setdefault(name, str(folder / "wandb"))
        import wandb

        # The workers measure the machines, and this process says nothing about the user's code.
        quiet: Any = dict.fromkeys(("x_disable_stats", "x_disable_meta", "disable_git", "disable_code", "silent"), True)
        settings = wandb.Settings(console="off", init_timeout=init_seconds, **quiet)
        self._run = run = wandb.init(dir=folder, resume="allow", settings=settings, **msgspec.structs.asdict(setup.run))
        run.config.update(setup.config, allow_val_change=True)
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        self._table, self._image = wandb.Table, wandb.Image
        self.url = None if run.offline or run.disabled else run.url
        self._received = {key: run.summary.get(key) for key in ("step", "eval_time")} if run.resumed else {}

    def has(self, row: LogRow) -> bool:
        """Whether the server got this row earlier. It got them in order, a step's validation after the step."""
        last = self._received.get("step")
        if row["step"] == last and "eval_time" in row:
            return row["eval_time"] == self._received["eval_time"]
        return last is not None and row["step"] <= last

    def log(self, row: LogRow, index: int) -> None:
        """Online, wandb numbers the rows on from the server's last. Offline, each job would start again at 0."""
        self._run.log(row, step=None if self.url else index, commit=True)

    def table(self, rows: list[list[Any]], index: int) -> None:
        table = self._table(columns=["step", "prompt", "completion", "reward"], data=[row[:-1] for row in rows])
        if any(row[-1] for row in rows):
            table.add_column("images", [list(map(self._image, thumbnails(row[-1]))) for row in rows])
        self.log({"step": rows[-1][0], "completions": table}, index)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, folder: Path, after: int, index: int) -> None:
        """Its readers drop what earlier files hold of the steps beyond `after`."""
        from tensorboardX import SummaryWriter

        suffix = f".{index:09}"
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=after + 1, filename_suffix=suffix)

    def log(self, row: LogRow, index: int) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name.replace("+", "_"), value, row["step"])
        self._writer.flush()

    def table(self, rows: list[list[Any]], index: int) -> None:
        step, prompt = rows[-1][:2]
        parts = [prompt, *(f"[reward {reward}] {text}" for own, _, text, reward, _ in rows if own == step)]
        lines = "\n\n".join(parts).splitlines()
        self._writer.add_text("completions", "\n".join(f"    {line}" for line in lines), step)  # a Markdown code block

    def finish(self, failed: bool) -> None:
        self._writer.close()


class Session:
    def __init__(self, setup: TrackerConfig) -> None:
        self._folder, self._wanted = Path(setup.folder), setup.wanted
        self._sinks: dict[str, Wandb | TensorBoard] = {}
        reached = list(setup.wanted)
        if "wandb" in setup.wanted:
            with self._trying("wandb"):
                self._sinks["wandb"] = client = _connect(setup)
                if client.url:
                    _say(f"wandb: {client.url}")
                    reached.append("wandb's server")
        self._path = self._folder / "logs" / "trackers.json"
        self._position = Position(setup.run.id, reached, run=setup.run)
        if (stored := read_position(self._folder)) and stored.run_id == setup.run.id:
            self._position.rows = stored.rows
            self._position.safe_step = stored.safe_step if set(reached) <= set(stored.reached) else -1
        self._sent = self._position.safe_step
        self._recent: collections.deque[tuple[float, int]] = collections.deque()  # when each later step was sent

    def begin(self, done: int) -> None:
        """Send again what a kill may have lost, or what was logged before tracking was turned on."""
        self._sent = min(self._sent, done) if done else -1
        self._position.safe_step = min(self._position.safe_step, self._sent)
        self._recent.clear()
        if "tensorboard" in self._wanted:
            with self._trying("tensorboard"):
                if earlier := self._sinks.get("tensorboard"):
                    earlier.finish(False)
                self._sinks["tensorboard"] = TensorBoard(self._folder, self._sent, self._position.rows)
        missing = range(self._sent + 1, done + 1) if done else ()
        for row in JsonlLog(self._folder / "logging.jsonl"):
            if row["step"] in missing:
                client = self._sinks.get("wandb")
                self.log(row, skip="wandb" if isinstance(client, Wandb) and client.has(row) else None)

    def log(self, row: LogRow, skip: str | None = None) -> None:
        self._each("log", only_numbers(row), skip)
        self._sent = row["step"]
        self._recent.append((time.monotonic(), self._sent))
        while time.monotonic() - self._recent[0][0] > _BUFFER_SECONDS:
            self._position.safe_step = self._recent.popleft()[1] - 1  # its validation row may be younger

    def table(self, rows: list[list[Any]]) -> None:
        self._each("table", rows)

    def finish(self, failed: bool) -> None:
        for name, sink in reversed(list(self._sinks.items())):
            with self._trying(name):
                sink.finish(failed)
        if len(self._sinks) == len(self._wanted):
            self._position.safe_step = self._sent
        self._save_position()

    def _each(self, verb: str, value: Any, skip: str | None = None) -> None:
        self._position.rows += 1
        if len(self._sinks) < len(self._wanted):
            self._position.safe_step = -1
        self._save_position()
        for name in [name for name in self._sinks if name != skip]:
            with self._trying(name):
                getattr(self._sinks[name], verb)(value, self._position.rows - 1)

    def _save_position(self) -> None:
        with contextlib.suppress(OSError):
            write_json(self._path, msgspec.to_builtins(self._position))

    @contextlib.contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._sinks.pop(name, None)
            _say(f"Warning: reporting to {name} has stopped, which does not affect training ({error!r}).")


def only_numbers(row: LogRow) -> LogRow:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def _connect(setup: TrackerConfig) -> Wandb:
    """Online if that works in good time, and otherwise offline."""
    if os.environ.get("WANDB_MODE", "online") in ("offline", "dryrun", "disabled"):
        return Wandb(setup, init_seconds=90)
    limit = float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS))
    importlib.import_module("wandb")  # which is slow on a shared file system, and no sign of a silent server
    watchdog = threading.Timer(limit, _go_offline, [f"no answer in {limit:g} s", setup.folder])
    watchdog.daemon = True
    watchdog.start()
    try:
        client = Wandb(setup, limit)
    except Exception as error:
        _go_offline(str(error), setup.folder)
    _decided.acquire()
    watchdog.cancel()
    return client


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the controller is gone
        os.write(1, f"{' '.join(redact(text).split())}\n".encode(errors="replace"))


def _end_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def _go_offline(why: str, folder: str) -> NoReturn:
    """As a new program, since the client may be stuck anywhere. No line has been read yet."""
    _decided.acquire()
    _say(f"Warning: wandb cannot be used online ({why[:300]}), so it logs offline. {_SYNC.format(shlex.quote(folder))}")
    _end_children()
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    os.execve(sys.executable, sys.orig_argv, environment | {"WANDB_MODE": "offline"})


def _give_up(folder: str) -> NoReturn:
    _say(f"Warning: wandb has not finished uploading in {FINISH_SECONDS} s. {_SYNC.format(shlex.quote(folder))}")
    _end_children()
    os._exit(0)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # Slurm's warnings are for the controller
        signal.signal(number, signal.SIG_IGN)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    setup = msgspec.json.decode(os.environ[SETUP], type=TrackerConfig)
    session, failed = Session(setup), False
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            verb, value = json.loads(line)
            if verb == "finish":
                failed = value
            else:
                getattr(session, verb)(value)
    deadline = threading.Timer(FINISH_SECONDS, _give_up, [setup.folder])
    deadline.daemon = True
    deadline.start()
    session.finish(failed)


if __name__ == "__main__":
    main()
