"""The commands that wait for a worker's main thread."""

import collections
import threading

from suite.rpc.messages import Generate, Message, Publish, TakeWeights


class Inbox:
    def __init__(self) -> None:
        self._commands: collections.deque[Message] = collections.deque()
        self._arrived = threading.Semaphore(0)

    def put(self, command: Message) -> None:
        self._commands.append(command)
        self._arrived.release()

    def get(self) -> Message:
        self._arrived.acquire()
        return self._commands.popleft()

    def interrupts(self, model: str) -> bool:
        """Whether the next command is for this model's sampler. Any other waits until that is idle."""
        match self._commands[0] if self._commands else None:
            case Generate() as command:
                return command.model == model
            case Publish() | TakeWeights():
                return model == "policy"
        return False
