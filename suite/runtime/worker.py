"""A worker's process: connect to the controller, then do as told until the connection closes."""

import faulthandler
import logging
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

from suite.errors import ConfigError
from suite.runtime import heartbeat, messages
from suite.runtime.channel import Channel
from suite.runtime.launcher import TICKET, Ticket, worker_log

log = logging.getLogger(__name__)


def main() -> NoReturn:
    ticket = msgspec.json.decode(os.environ.pop(TICKET), type=Ticket)
    if ticket.rank is None:
        rank, local_rank = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_LOCALID"])
    else:
        rank = local_rank = ticket.rank
    _log_to(worker_log(Path(ticket.logs), ticket.pool, rank))

    from suite.losses.catalogue import AnyLoss
    from suite.runtime.host import Host
    from suite.telemetry.gauge import Gauge

    connection = socket.create_connection((ticket.address, ticket.port), timeout=60)
    address = connection.getsockname()[0]
    _set_environment(address)
    commands = messages.Command | messages.Forward[AnyLoss]
    channel = Channel(connection, bytes.fromhex(ticket.secret), accepting=False, receives=commands)
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    channel.send(messages.Hello(ticket.pool, rank, local_rank, node, os.getpid()))
    heartbeat.listen(lambda: channel.send(messages.Progress()))

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    gauge = Gauge(ticket.pool, rank, channel.send)
    host = Host(ticket.pool, rank, address, gauge)
    try:
        while True:
            with gauge.measuring(command := inbox.get()):
                reply = host.handle(command)
            channel.send(reply)
    except Exception as error:
        log.exception("failed")
        users_fault = isinstance(error, ConfigError)
        channel.send(messages.Failure(str(error) if users_fault else traceback.format_exc(), users_fault))
    while True:  # Leaving now would make the peers fail too, and hide which error came first.
        signal.pause()


def _listen(channel: Channel, inbox: queue.SimpleQueue[Any]) -> None:
    """End the process when the controller goes, even while the main thread is stuck in a collective."""
    try:
        while True:
            inbox.put(channel.receive())
    except OSError:
        os._exit(0)
    except Exception:
        log.exception("cannot read a command")
        os._exit(1)


def _log_to(path: Path) -> None:
    with path.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(sys.stderr)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", force=True)
    logging.getLogger("suite").setLevel(logging.INFO)
    logging.captureWarnings(True)


def _set_environment(address: str) -> None:
    """Defaults only: what the user or the site has set stays."""
    cache = Path(tempfile.gettempdir()) / f"hetsuite-{os.getuid()}"  # compilers race on shared file systems
    defaults = {"TRITON_CACHE_DIR": str(cache / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # paging frees and takes huge blocks, which would fragment the cache
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            defaults["GLOO_SOCKET_IFNAME"] = interface
            if address.startswith("127."):
                defaults["NCCL_SOCKET_IFNAME"] = interface
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


if __name__ == "__main__":
    main()
