"""The rollout service's records: a completion that is wanted, and a replica with what it has been given."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Array
from suite.common.errors import RunError
from suite.rpc.messages import Completion, Message, Request
from suite.rpc.replica import Replica


@dataclass(eq=False)
class Job:
    """One completion. It may pause and go on many times, on any replica."""

    request: Request  # with one seed. Each sending gives it a key.
    version: int  # of the oldest weights that may sample it
    home: "Place | None" = None  # of the episode's turn before; once it is done, its own
    completion: Completion = field(default_factory=Completion.unstarted)
    versions: Array = field(default_factory=lambda: np.zeros(0, np.int32))  # of the weights that drew each token
    prompt_experts: Array | None = None  # of the prompt's last tokens
    draft: Array = field(default_factory=lambda: np.zeros(0, np.int32))  # a watched one's tokens so far
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    done: bool = False
    stopping: bool = False
    running: "Place | None" = None
    losses: int = 0  # the run's own replicas that were lost while they had it
    errors: int = 0  # those of them that raised one

    async def wait(self) -> None:
        while not self.done:
            await self.changed.wait()
            self.changed.clear()

    def extend(self, completion: Completion, version: int) -> None:
        new = len(completion.tokens) - len(self.versions)
        self.completion, self.versions = completion, np.append(self.versions, np.full(new, version, np.int32))

    def cut(self, length: int) -> None:
        """End it after so many tokens, as a stop token would."""
        whole = self.completion
        experts = None if whole.experts is None else whole.experts[: length - 1]
        self.completion = Completion(whole.tokens[:length], whole.logprobs[:length], False, experts)
        self.versions = self.versions[:length]

    def end(self) -> None:
        self.done = True
        self.changed.set()

    def unless_done(self) -> "Job":
        """For repeating a share: itself, or a stand-in whose result nobody waits for."""
        return Job(self.request, self.version) if self.done else self

    @property
    def likeness(self) -> object:
        """Jobs with the same are sent as one request, and so share their prompt."""
        request = self.request
        if self.home or request.watched:
            return self
        return request.prompt.tobytes(), request.max_tokens, request.temperature, self.version


Bundle = list[Job]  # of one likeness


def request_for(bundle: Bundle, key: int = 0) -> Request:
    first = bundle[0]
    drawn = [job.completion for job in bundle] if any(len(job.versions) for job in bundle) else []
    after = (first.home.key, first.home.sample) if first.home else None
    return replace(first.request, key=key, seeds=[job.request.seeds[0] for job in bundle], drawn=drawn, after=after)


@dataclass(eq=False)
class Seat:
    replica: Replica
    version: int  # of the last weights that were sent to it; -1 for none
    loaded: int = -1  # the version that it last reported
    room: int | None = None  # as it last reported; None until it is ready
    unreported: int = 0  # the cache tokens of all that it was dealt, less those that `room` counts
    received: int = 0
    load: int = 0  # the cache tokens of its unfinished requests
    held: list[Bundle] = field(default_factory=list)  # dealt, but not yet sent
    sent: dict[int, tuple[dict[int, Job], int]] = field(default_factory=dict)  # by key: jobs by sample, and tokens
    share: list[Bundle] = field(default_factory=list)  # what is to be repeated if it is lost

    @property
    def is_idle(self) -> bool:
        return self.room is not None and not (self.held or self.sent)

    @property
    def has_room(self) -> bool:
        return self.is_idle or (self.room or 0) > self.unreported

    def deal(self, bundle: Bundle) -> None:
        tokens = request_for(bundle).cache_tokens
        self.held.append(bundle)
        self.load += tokens
        self.unreported += tokens

    def send(self, command: Message) -> None:
        with contextlib.suppress(RunError):  # it has been lost, and the news is on its way
            self.replica.send(command)


@dataclass(frozen=True)
class Place:
    seat: Seat
    key: int
    sample: int
