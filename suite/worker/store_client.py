"""The controller's store, as torch.distributed uses it."""

import threading
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist

from suite.rpc.channel import connect
from suite.rpc.messages import Access
from suite.rpc.store import Answer, Request


class StoreClient(dist.Store):
    """Keep a reference to it for as long as its groups live: torch holds only the C++ half."""

    timeout: timedelta  # which torch's stubs leave out

    def __init__(self, access: Access, timeout: timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._channel = connect(access, receives=Answer)
        self._lock = threading.Lock()  # NCCL's monitor asks from a thread of its own

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(Request("set", [key], _as_bytes(value)))

    def get(self, key: str) -> bytes:
        return self._await(Request("get", [key], seconds=self.timeout.total_seconds()))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._await(Request("wait", keys, seconds=(timeout or self.timeout).total_seconds()))

    def check(self, keys: list[str]) -> bool:
        return self._ask(Request("wait", keys)) is not None

    def add(self, key: str, value: int) -> int:
        return int(self._await(Request("add", [key], b"%d" % value)))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        found = self._ask(Request("compare_set", [key], _as_bytes(desired_value), _as_bytes(expected_value)))
        return _as_bytes(expected_value) if found is None else found  # as TCPStore answers for a missing key

    def delete_key(self, key: str) -> bool:
        return self._ask(Request("delete", [key])) is not None

    def num_keys(self) -> int:
        return int(self._await(Request("count", [])))

    def clone(self) -> Self:
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # the names by which C++ looks for them

    def _ask(self, request: Request) -> Any:
        with self._lock:
            self._channel.send(request)
            return self._channel.receive().value

    def _await(self, request: Request) -> bytes:
        if (value := self._ask(request)) is None:
            raise dist.DistStoreError(f"no other worker set {', '.join(request.keys)} in {request.seconds:g} s")
        return value


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
