"""How a job of further samplers finds a run, and what it says to get in."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from suite.config.config import Config
from suite.config.placement import Pool
from suite.rpc.channel import Channel
from suite.rpc.launcher import Process, Ticket
from suite.rpc.messages import Access

FOLDER = "joining"  # in the run folder, and only the user's to read
CREDENTIAL, CONFIG = "credential.json", "config.json"


class Offer(Struct):
    """Of one replica. The connection lasts as long as that does, and any further message withdraws it."""

    job_id: str | None


class Admission(Struct, tag=True):
    ticket: Ticket
    variables: dict[str, str]  # the rollout pool's `slurm.env`, which no file holds


class Dismissal(Struct, tag=True):
    problem: str | None  # if the replica never came to sample


def private_folder(run: Path) -> Path:
    folder = run / FOLDER
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    return folder


def write_private(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
    draft.replace(path)


def store_config(config: Config) -> None:
    write_private(private_folder(config.run.output_dir) / CONFIG, config.model_dump_json().encode())


def read_credential(run: Path) -> Access | None:
    """None while no controller is listening."""
    try:
        return msgspec.json.decode((run / FOLDER / CREDENTIAL).read_bytes(), type=Access)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None


def as_joined(config: Config, pool: Pool) -> Config:
    """The run's config for workers that sample on `pool`, in a job of their own."""
    runtime = config.runtime.model_copy(update={"replica_failover": True, "debug_worker": None})
    return config.model_copy(update={"pools": (pool,), "runtime": runtime, "teacher": None, "named_teachers": {}})


class JoinerLauncher:
    """The other job starts the workers."""

    def __init__(self, channel: Channel, address: str, job_id: str | None, variables: dict[str, str]) -> None:
        self._channel, self._variables = channel, variables
        self.address = self.outside_address = address
        self.job_id = job_id

    def start(self, pool: Pool, ticket: Ticket, ranks: range) -> list[Process]:
        self._channel.send(Admission(ticket, self._variables))
        return []

    def first_gpu(self, pool: Pool, node: str) -> int:
        return 0
