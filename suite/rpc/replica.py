"""One copy of a model that samples on its own, as the controller reaches it."""

from dataclasses import dataclass

from suite.rpc.messages import Message, Serving
from suite.rpc.workers import Worker, Workers


@dataclass(eq=False)
class Replica:
    workers: Workers
    ranks: list[Worker]
    serving: Serving | None = None  # None if it lives and dies with the run, and gets its weights by a collective
    joined: bool = False  # it came from another job
    has_worked: bool = False

    def __str__(self) -> str:
        return str(self.ranks[0])

    @property
    def node(self) -> str:
        return self.ranks[0].hello.result().node

    def send(self, command: Message) -> None:
        with self.workers.together():
            for worker in self.ranks:
                self.workers.send(worker, command)
