"""The workers' store, beside torch's own."""

import contextlib
import socket
import threading
from datetime import timedelta

import msgspec
import pytest
import torch.distributed as dist

from suite.rpc.store import Request, StoreServer
from suite.worker.store_client import StoreClient

LONG = timedelta(seconds=60)


@pytest.fixture
def server():
    with contextlib.closing(StoreServer("127.0.0.1")) as opened:
        yield opened


def exercise(inner):
    store = dist.PrefixStore("pool", inner)  # so that each call comes from C++, as a backend's do
    store.set("a", b"\0\xff")
    store.append("a", "z")
    return [
        *(store.get("a"), store.add("n", 2), store.add("n", -5), store.get("n")),
        *(store.check(["a", "n"]), store.check(["a", "absent"]), store.wait(["a", "n"])),
        *(store.compare_set("c", "old", "1"), store.compare_set("c", "", "2"), store.compare_set("c", "1", "3")),
        *(store.compare_set("c", "2", "4"), store.multi_get(["a", "c"]), store.clone().get("c"), store.num_keys()),
        *(store.delete_key("a"), store.delete_key("a"), store.check(["a"])),
    ]


def test_it_answers_as_torchs_store_does(server):
    ours = StoreClient(server.access, LONG)
    assert exercise(ours) == exercise(dist.HashStore())
    with pytest.raises(dist.DistStoreError, match="no other worker set never in 0.01 s"):
        ours.wait(["never"], timedelta(milliseconds=10))


def test_a_reader_waits_for_the_writer(server):
    reader, writer = (StoreClient(server.access, LONG) for _ in range(2))
    threading.Timer(0.05, writer.set, ["id", "of NCCL"]).start()
    assert reader.get("id") == b"of NCCL"


def test_a_client_without_the_secret_changes_nothing(server):
    worker = StoreClient(server.access, LONG)
    worker.set("id", "ours")
    with pytest.raises(ConnectionRefusedError):
        StoreClient(msgspec.structs.replace(server.access, secret=b"another run's"), LONG)
    request = msgspec.msgpack.encode(Request("delete", ["id"]))
    with socket.create_connection((server.access.address, server.access.port), timeout=60) as connection:
        connection.sendall(bytes(64) + len(request).to_bytes(8) + request)  # it goes on after a failed handshake
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(100):
                pass
    assert worker.get("id") == b"ours"
