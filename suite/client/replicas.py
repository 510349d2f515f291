"""The samplers as the controller sees them: their weights' version, and which replica gets which request."""

import collections
from collections.abc import Sequence
from typing import Literal

from suite.config.config import Config
from suite.rpc.messages import Generate, Generated, Publish, Request, Sampled
from suite.rpc.workers import Workers

_ROUND_TOKENS = 16  # a round trip to the workers costs far less than decoding these


class Replicas:
    """They work in rounds that end together, so that who samples what does not depend on who was faster."""

    def __init__(self, config: Config, workers: Workers, model: Literal["policy", "teacher"] = "policy") -> None:
        role, width = ("rollout", config.replica_size) if model == "policy" else ("teacher", 1)
        ranks = workers.of(role)
        self._workers = workers
        self._model = model
        self._limit = config.runtime.stall_timeout, "stall_timeout"
        self._ranks = [ranks[first : first + width] for first in range(0, len(ranks), width)]
        self._loses_weights = config.paging.sleep_level == 2 and len(config.pool(role).roles) > 1
        self._version = -1  # nothing is assumed of the samplers before the first publish
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: list[dict[int, int]] = [{} for _ in self._ranks]  # each request's tokens, by its key
        self._room: list[int] = []
        self._homes: dict[int, int] = {}  # the replica that may have a key's earlier turns in its prefix cache

    def __len__(self) -> int:
        return len(self._ranks)

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(self._running)

    def publish(self, version: int) -> None:
        """Give them the weights that the trainer has now, which are those of `version`, unless they have them."""
        everything = self._version < 0 or self._loses_weights
        if self._model == "policy" and (everything or version != self._version):
            self._workers.call(self._workers.of("train", "rollout"), Publish(version, everything), *self._limit)
        self._version = version

    def begin(self, version: int) -> None:
        """Start a batch. Other roles may have taken or freed memory since the last."""
        self.publish(version)
        self._homes.clear()
        self._room = [0] * len(self)
        if len(self) > 1:
            self._round([[] for _ in self._ranks], range(len(self)), steps=0)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def advance(self, more_to_come: bool) -> list[Sampled]:
        """One round, and the requests that ended in it. It runs to the end if nothing would be left to hand out."""
        shares = self._hand_out()
        active = [replica for replica, running in enumerate(self._running) if running]
        return self._round(shares, active, _ROUND_TOKENS if more_to_come or self._waiting else None)

    def _hand_out(self) -> list[list[Request]]:
        """To the least loaded replica that has any room, where the last request waits for the rest that it needs."""
        shares: list[list[Request]] = [[] for _ in self._ranks]
        loads = [sum(running.values()) for running in self._running]
        while self._waiting:
            free = [each for each, room in enumerate(self._room) if room > 0 or not loads[each] or len(self) == 1]
            if not free:
                break
            request = self._waiting.popleft()
            home = self._homes.get(request.key)
            replica = home if home is not None and home in free else min(free, key=loads.__getitem__)
            self._homes |= dict.fromkeys(range(request.key, request.key + len(request.seeds)), replica)
            shares[replica].append(request)
            self._running[replica][request.key] = request.cache_tokens
            loads[replica] += request.cache_tokens
            self._room[replica] -= request.cache_tokens
        return shares

    def _round(self, shares: list[list[Request]], active: Sequence[int], steps: int | None) -> list[Sampled]:
        commands = {replica: Generate(self._version, shares[replica], steps, self._model) for replica in active}
        calls = [(rank, commands[replica]) for replica in active for rank in self._ranks[replica]]
        replies: list[Generated] = self._workers.call_each(calls, "generate", *self._limit)[:: len(self._ranks[0])]
        for replica, reply in zip(active, replies, strict=True):
            self._room[replica] = reply.room
            for sampled in reply.results:
                del self._running[replica][sampled.key]
        return [sampled for reply in replies for sampled in reply.results]
