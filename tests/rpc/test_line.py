import contextlib
import queue

import pytest

from suite.common.event_loop import EventLoop
from suite.rpc.channel import Listener, connect, frame
from suite.rpc.line import Line
from suite.rpc.messages import Note

LARGE = "x" * 2**25  # more than any socket's buffer


@pytest.fixture
def open_line():
    """Lines on one loop. Each comes with its worker's end and with what it hears, which ends with None."""
    with contextlib.closing(EventLoop()) as loop, contextlib.ExitStack() as stack:

        def open_line(*early):
            line, heard = Line(loop), queue.Queue()
            for message in early:
                line.send(message)
            listener = Listener("127.0.0.1", Note, lambda channel: heard.put(line.connect(channel, heard.put).result()))
            stack.callback(listener.close)
            return line, stack.enter_context(contextlib.closing(connect(listener.access, Note))), heard

        yield open_line


def test_messages_keep_their_order_from_before_the_connection_to_its_end(open_line):
    line, worker, heard = open_line(Note("first"), Note(LARGE))
    line.send(Note("last"))
    assert [worker.receive().text for _ in range(3)] == ["first", LARGE, "last"]
    worker.send(Note(LARGE))
    worker.send(Note("bye"))
    worker.close()
    assert [heard.get(timeout=30) for _ in range(3)] == [Note(LARGE), Note("bye"), None]


def test_a_worker_that_freezes_within_a_message_holds_up_no_other(open_line):
    _, frozen, unheard = open_line(Note(LARGE), Note(LARGE))
    frozen.send_bytes(memoryview(frame(Note("cut short")))[:-3])
    line, worker, heard = open_line()
    line.send(Note("ask"))
    worker.send(Note(worker.receive().text + "ed"))
    assert heard.get(timeout=30) == Note("asked")
    frozen.close()
    assert unheard.get(timeout=30) is None
