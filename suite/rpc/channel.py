"""Typed records over TCP, between two ends that both know the run's secret. Nothing is unpickled."""

import contextlib
import hmac
import secrets
import selectors
import socket
import threading
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from suite.rpc.messages import Access

SIZE_BYTES = 8  # before each message
_HANDSHAKE_SECONDS = 30


class WrongSecret(ConnectionRefusedError):
    pass


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    raise NotImplementedError(f"cannot send a {type(value).__name__}")


def _decode_array(_: type, value: Any) -> Any:
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape).copy()


def encode(message: Any) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_array)


def frame(message: msgspec.Struct) -> bytes:
    data = encode(message)
    return len(data).to_bytes(SIZE_BYTES) + data


def decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind, dec_hook=_decode_array)


class Channel:
    def __init__(self, connection: socket.socket, secret: bytes, accepting: bool, receives: Any) -> None:
        """Raise OSError unless the other end proves that it has the secret."""
        self.socket = connection
        self._lock = threading.Lock()
        self.decode = decoder(receives).decode
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.settimeout(_HANDSHAKE_SECONDS)
            self._authenticate(secret, accepting)
            connection.settimeout(None)
        except OSError:
            connection.close()
            raise

    def send(self, message: msgspec.Struct) -> None:
        self.send_bytes(memoryview(frame(message)))

    def receive(self) -> Any:
        """Raise OSError once the other end is gone."""
        return self.decode(self._read(int.from_bytes(self._read(SIZE_BYTES))))

    def send_bytes(self, data: memoryview) -> None:
        """Bulk data, whose size the other end knows."""
        with self._lock:
            self.socket.sendall(data)

    def receive_into(self, data: memoryview) -> None:
        while data:
            if not (count := self.socket.recv_into(data)):
                raise ConnectionResetError("the connection was closed")
            data = data[count:]

    def has_news(self, seconds: float) -> bool:
        """Wait so long for a message to begin, or for the other end to go."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def limit_silence(self, seconds: float) -> None:
        """From now on, raise OSError where a transfer stalls for so long."""
        self.socket.settimeout(seconds)

    def hang_up(self) -> None:
        """Both ends find the connection closed."""
        with contextlib.suppress(OSError):  # already disconnected
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.socket.close()

    def _authenticate(self, secret: bytes, accepting: bool) -> None:
        mine = secrets.token_bytes(32)
        self.socket.sendall(mine)
        theirs = bytes(self._read(32))
        self.socket.sendall(hmac.digest(secret, bytes([accepting]) + theirs + mine, "sha256"))
        if not hmac.compare_digest(
            self._read(32), hmac.digest(secret, bytes([not accepting]) + mine + theirs, "sha256")
        ):
            raise WrongSecret("the other end does not have this run's secret")

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.receive_into(memoryview(data))
        return data


class Listener:
    """Accepts channels on a free port, and serves each in a thread of its own until it breaks."""

    def __init__(
        self, address: str, receives: Any, serve: Callable[[Channel], None], refused: Callable[[], None] = lambda: None
    ) -> None:
        """`refused` is called for each peer that lacks the secret."""
        self._receives, self._serve, self._refused = receives, serve, refused
        self._socket = socket.create_server((address, 0), backlog=4096)
        self.access = Access(address, self._socket.getsockname()[1], secrets.token_bytes(32))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # closed
            while True:
                threading.Thread(target=self._attend, args=self._socket.accept()[:1], daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, self.access.secret, accepting=True, receives=self._receives)
        except OSError:
            return self._refused()
        with contextlib.closing(channel), contextlib.suppress(OSError):  # the peer has gone
            self._serve(channel)


def connect(access: Access, receives: Any) -> Channel:
    connection = socket.create_connection((access.address, access.port), timeout=60)
    return Channel(connection, access.secret, accepting=False, receives=receives)
