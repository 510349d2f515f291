"""A worker's process: connect to the controller, then do as told until the connection closes."""

import contextlib
import errno
import faulthandler
import gc
import logging
import os
import queue
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NoReturn

import msgspec
import psutil

from suite.common import debugger, heartbeat, notices
from suite.common.errors import ConfigError
from suite.common.scratch import node_cache
from suite.common.secrets import redact
from suite.rpc import messages
from suite.rpc.channel import Channel
from suite.rpc.launcher import TICKET, Ticket, worker_log
from suite.worker.inbox import Inbox

log = logging.getLogger(__name__)


def main() -> NoReturn:
    warnings: queue.SimpleQueue[int] = queue.SimpleQueue()
    signal.signal(signal.SIGUSR2, lambda number, _: warnings.put(number))
    ticket = msgspec.json.decode(os.environ.pop(TICKET), type=Ticket)
    if ticket.rank is None:
        rank, local_rank = ticket.first_rank + int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_LOCALID"])
    else:
        rank, local_rank = ticket.rank, ticket.rank - ticket.first_rank
    _log_to(worker_log(Path(ticket.logs), ticket.pool, rank))
    _set_environment()

    sys.modules.setdefault("wandb", None)  # type: ignore[arg-type]  # Megatron would spend a second importing it
    gc.disable()  # until the libraries are in
    from suite.losses.catalogue import AnyLoss
    from suite.methods.losses import CustomLoss, UserPolicyLoss
    from suite.telemetry.worker_monitor import WorkerMonitor
    from suite.worker.role_host import RoleHost

    connection = socket.create_connection((ticket.address, ticket.port), timeout=60)
    address = connection.getsockname()[0]
    _choose_interface(address)
    commands = messages.Command | messages.Aside | messages.Forward[AnyLoss | UserPolicyLoss | CustomLoss]
    channel = Channel(connection, bytes.fromhex(ticket.secret), accepting=False, receives=commands)
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    channel.send(messages.Hello(ticket.pool, rank, ticket.first_local_rank + local_rank, node, os.getpid()))
    heartbeat.listen(lambda: channel.send(messages.Heartbeat()))
    notices.listen(lambda text: channel.send(messages.Note(text)))
    signal.signal(signal.SIGTERM, lambda number, _: warnings.put(number))  # preemption, with time left to save

    inbox = Inbox()
    monitor = WorkerMonitor(ticket.pool, rank, channel.send)
    host = RoleHost(ticket.pool, rank, address, monitor, inbox, channel.send)
    typed: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox, typed, host.prefetch), daemon=True).start()
    threading.Thread(target=_pass_on, args=(warnings, channel), daemon=True).start()

    def ask(text: str) -> str:
        channel.send(messages.DebuggerPrompt(text))
        return typed.get()

    debugger.install(f"{ticket.pool} {rank}", ask)
    try:
        while True:
            if isinstance(command := inbox.get(), messages.Ping):
                channel.send(messages.Done())
                continue
            with monitor.measuring(command):
                if isinstance(command, messages.Load) and command.debug:
                    breakpoint()  # `debug_worker`: set breakpoints with `b FILE:LINE`, then `continue`
                reply = host.handle(command)
            channel.send(reply)
            if isinstance(command, messages.Probe):
                gc.freeze()  # so that no collection walks through the libraries in the middle of a step
                gc.enable()
                _show_stack_on_crash()
    except BaseException as error:  # torch's checkpointing raises one that is no Exception
        text = redact(traceback.format_exc())
        log.error("failed\n%s", text)
        channel.send(messages.Failure(str(error) if isinstance(error, ConfigError) else text, _kind(error, text)))
    while True:  # Leaving now would make the peers fail too, and hide which error came first.
        signal.pause()


def _kind(error: BaseException, trace: str) -> Literal["config", "memory", "disk", "other"]:
    """By the text, since libraries wrap these errors in their own."""
    if isinstance(error, ConfigError):
        return "config"
    if any(os.strerror(number) in trace for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return "disk"
    return "memory" if re.search("MemoryError|out of memory|can't allocate memory", trace) else "other"


def _listen(
    channel: Channel, inbox: Inbox, typed: queue.SimpleQueue[str], prefetch: Callable[[messages.Prefetch], None]
) -> None:
    """End the process when the controller goes, even while the main thread is stuck in a collective."""
    try:
        while True:
            match message := channel.receive():
                case messages.AskStacks():
                    channel.send(messages.Stacks(debugger.main_stack()))
                case messages.Typed():
                    typed.put(message.line)
                case messages.Prefetch():
                    threading.Thread(target=prefetch, args=(message,), daemon=True).start()
                case _:
                    inbox.put(message)
    except OSError:
        os._exit(0)
    except Exception:
        log.exception("cannot read a command")
        os._exit(1)


def _pass_on(warnings: queue.SimpleQueue[int], channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while True:
            channel.send(messages.Signalled(warnings.get()))


def _log_to(path: Path) -> None:
    with path.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    _show_stack_on_crash()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", force=True)
    logging.getLogger("suite").setLevel(logging.INFO)
    logging.captureWarnings(True)


def _show_stack_on_crash() -> None:
    """Call it again after the imports: one that comes with vLLM sets a handler that shows only native frames."""
    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable(sys.stderr)


def _set_environment() -> None:
    """Call before torch is imported, which reads some of these and sets others. What the user or the site set stays."""
    cache = node_cache()
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache / "inductor"))
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # paging frees and takes huge blocks, which would fragment the cache
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    programs = str(Path(sys.executable).parent)
    if programs not in os.get_exec_path():  # as if this Python were activated: vLLM builds kernels with its `ninja`
        os.environ["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])


def _choose_interface(address: str) -> None:
    """The one that reaches the controller, unless another was named. It is read when a group is formed."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if address.startswith("127."):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


if __name__ == "__main__":
    main()
