"""Typed records over TCP, between two ends that both know the run's secret. Nothing is unpickled."""

import contextlib
import hmac
import secrets
import socket
import threading
from typing import Any

import msgspec
import numpy as np

_HANDSHAKE_SECONDS = 30


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    raise NotImplementedError(f"cannot send a {type(value).__name__}")


def _decode_array(_: type, value: Any) -> Any:
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape).copy()


class Channel:
    def __init__(self, connection: socket.socket, secret: bytes, accepting: bool, receives: Any) -> None:
        """Raise OSError unless the other end proves that it has the secret."""
        self._socket = connection
        self._lock = threading.Lock()
        self._decoder = msgspec.msgpack.Decoder(receives, dec_hook=_decode_array)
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
        data = msgspec.msgpack.encode(message, enc_hook=_encode_array)
        with self._lock:
            self._socket.sendall(len(data).to_bytes(8) + data)

    def receive(self) -> Any:
        """Raise OSError once the other end is gone."""
        return self._decoder.decode(self._read(int.from_bytes(self._read(8))))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # already disconnected
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _authenticate(self, secret: bytes, accepting: bool) -> None:
        mine = secrets.token_bytes(32)
        self._socket.sendall(mine)
        theirs = bytes(self._read(32))
        self._socket.sendall(hmac.digest(secret, bytes([accepting]) + theirs + mine, "sha256"))
        if not hmac.compare_digest(
            self._read(32), hmac.digest(secret, bytes([not accepting]) + mine + theirs, "sha256")
        ):
            raise ConnectionRefusedError("the other end does not have this run's secret")

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            if not (count := self._socket.recv_into(missing)):
                raise ConnectionResetError("the connection was closed")
            missing = missing[count:]
        return data
