"""The controller's end of a worker's channel.

One event loop serves many. With a thread each, hundreds would spend their time asking for the interpreter's lock.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from suite.common.event_loop import EventLoop
from suite.rpc.channel import SIZE_BYTES, Channel, frame
from suite.rpc.messages import Message


class Line:
    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()

    def send(self, message: Message) -> None:
        """From any thread. It never blocks, even if the worker is frozen or has yet to connect."""
        self._loop.call(self._outbox.put_nowait, frame(message))

    def connect(self, channel: Channel, take: Callable[[Any], None]) -> Future[None]:
        """`take` gets each message, on the loop. The result comes once the other end is gone."""
        return self._loop.start(self._serve(channel, take))

    async def _serve(self, channel: Channel, take: Callable[[Any], None]) -> None:
        reader, writer = await asyncio.open_connection(sock=channel.socket)
        sending = asyncio.create_task(self._send_all(writer))
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                while True:
                    size = int.from_bytes(await reader.readexactly(SIZE_BYTES))
                    take(channel.decode(await reader.readexactly(size)))
        finally:
            sending.cancel()
            writer.transport.abort()

    async def _send_all(self, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):  # the reader finds the loss too
            while True:
                writer.write(await self._outbox.get())
                await writer.drain()
