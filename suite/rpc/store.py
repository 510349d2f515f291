"""The keys and values through which workers form their groups, served by the controller.

torch's own TCPStore would let any user who can reach its port read, set and delete them.
"""

import threading
from typing import Literal

from msgspec import Struct

from suite.rpc.channel import Channel, Listener

Verb = Literal["set", "get", "wait", "add", "compare_set", "delete", "count"]


class Request(Struct, array_like=True):
    verb: Verb
    keys: list[str]
    value: bytes = b""
    expected: bytes = b""  # for compare_set
    seconds: float = 0.0  # for get and wait


class Answer(Struct, array_like=True):
    value: bytes | None  # None: the keys are not there


class StoreServer:
    def __init__(self, address: str) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._awaited: dict[str, threading.Event] = {}  # per key, so that a new one wakes only those who want it
        self._closed = False
        self._listener = Listener(address, Request, self._serve)
        self.access = self._listener.access

    def close(self) -> None:
        self._listener.close()
        with self._lock:
            self._closed = True
            for event in self._awaited.values():
                event.set()

    def _serve(self, channel: Channel) -> None:
        while True:
            channel.send(Answer(self._answer(channel.receive())))

    def _answer(self, request: Request) -> bytes | None:
        if request.verb in ("get", "wait") and not all(self._wait_for(key, request.seconds) for key in request.keys):
            return None
        key = request.keys[0] if request.keys else ""
        with self._lock:
            match request.verb:
                case "wait":
                    return b""
                case "count":
                    return b"%d" % len(self._values)
                case "delete":
                    return self._values.pop(key, None)
                case "set":
                    self._set(key, request.value)
                case "add":
                    self._set(key, b"%d" % (int(self._values.get(key, 0)) + int(request.value)))
                case "compare_set" if self._values.get(key, b"") == request.expected:
                    self._set(key, request.value)
            return self._values.get(key)

    def _set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        if event := self._awaited.pop(key, None):
            event.set()

    def _wait_for(self, key: str, seconds: float) -> bool:
        with self._lock:
            if key in self._values or self._closed or not seconds:
                return key in self._values
            event = self._awaited.setdefault(key, threading.Event())
        return event.wait(seconds) and not self._closed
