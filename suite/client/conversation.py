"""One episode of an agent, as the endpoint sees it: the exact tokens of each call, and which calls continue which."""

import copy
import hashlib
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import numpy as np

from suite.batch.groups import Array
from suite.client.chat_model import ChatModel
from suite.client.episodes import Episode, merged
from suite.client.jobs import Job
from suite.config.sampling import SamplingSettings
from suite.data.dialect import THINK_BLOCK
from suite.data.messages import ChatMessage
from suite.data.row_images import ShownImages
from suite.data.row_notices import RowError
from suite.environments.chat_api import ApiError, ChatRequest, Reply
from suite.rpc.messages import Request


@dataclass(frozen=True)
class _Call:
    job: Job
    sequence: Episode  # up to the end of its reply
    branch: int


class Conversation:
    """A call that extends an earlier one goes on from that one's sampled ids. Any other starts a branch.

    All are sampled as the run's settings say, whatever they ask for, since the trainer scores them so.
    """

    def __init__(
        self,
        chat: ChatModel,
        settings: SamplingSettings,
        temperature: float | None,
        seed: tuple[int, ...],
        version: int,
    ) -> None:
        self._chat, self._settings, self.model = chat, settings, chat.name
        self._temperature, self._seed, self._version = temperature, seed, version
        self._calls: dict[bytes, _Call] = {}  # by the digest of their messages, with the reply
        self._branches: list[_Call] = []  # the last call of each
        self._last: Episode | None = None
        self._turns = self._tool_calls = self._tokens = 0
        self.out_of_turns = self.out_of_tokens = False

    def episode(self) -> Episode:
        """Its messages are those of the branch that had the last call."""
        episode = merged([call.sequence for call in self._branches], main=self._last)
        episode.calls, episode.out_of_turns = self._tool_calls, self.out_of_turns
        episode.truncated |= self.out_of_tokens
        return episode

    def reply(self, request: ChatRequest, choice: int) -> AsyncGenerator[Reply, None]:
        try:
            self._check_budget()
            self._chat.check_size(request)
            digests = _digests(request)
            earlier, sequence = self._continued(request, digests) or (None, self._begun(request))
            room = self._chat.room(request, sequence.tokens, self._settings.max_completion_length - self._tokens)
        except ApiError as error:
            self.out_of_tokens |= error.code == "context_length_exceeded"
            raise
        seed, watched = (*self._seed, self._turns), request.stream or bool(request.stop)
        sampling = Request(
            0, sequence.tokens, [seed], room, sequence.images, self._temperature, is_turn=True, watched=watched
        )
        job = self._chat.service.submit(sampling, self._version, after=earlier.job if earlier else None)
        self._turns += 1

        def record(job: Job, reply: Reply) -> None:
            self._tokens += len(job.completion.tokens)
            self._tool_calls += len(reply.calls)
            self._record(earlier, sequence, job, reply, digests[-1])

        return self._chat.follow(request, job, first_call=100 * self._turns % 100_000, record=record)

    def _check_budget(self) -> None:
        if self._turns == self._settings.max_turns:
            self.out_of_turns = True
            raise ApiError(f"This episode has used its `max_turns: {self._turns}`.", "max_turns_exceeded")
        if self._tokens >= (most := self._settings.max_completion_length):
            self.out_of_tokens = True
            raise ApiError(f"This episode has sampled its `max_completion_length: {most}`.", "episode_length_exceeded")

    def _begun(self, request: ChatRequest) -> Episode:
        shown = self._chat.shown(request.images)
        sequence = Episode(prompt=request.messages, tools=request.tools, images=shown.images)
        sequence.add_observation(self._chat.render(request, shown))
        return sequence

    def _continued(self, request: ChatRequest, digests: list[bytes]) -> tuple[_Call, Episode] | None:
        """The call whose reply is the request's last turn of the model, and that sequence with what follows."""
        turns = [index for index, message in enumerate(request.messages) if message["role"] == "assistant"]
        if not turns or turns[-1] == len(digests) - 1 or not (call := self._calls.get(digests[turns[-1]])):
            return None
        replies = _with_names(request.messages[turns[-1] + 1 :], request.messages[turns[-1]])
        shown = self._chat.shown(request.images[turns[-1] + 1 :])
        if (tokens := self._between(request, call.sequence, replies, shown)) is None:
            return None
        sequence = copy.copy(call.sequence)
        sequence.add_observation(tokens)
        sequence.messages, sequence.images = sequence.messages + replies, sequence.images + shown.images
        return call, sequence

    def _between(
        self, request: ChatRequest, earlier: Episode, replies: list[ChatMessage], shown: ShownImages
    ) -> Array | None:
        has_ended = int(earlier.tokens[-1]) in self._chat.tokenizer.stop_tokens
        try:
            return np.array(self._chat.dialogue(request.tools).between(replies, shown, has_ended), np.int32)
        except RowError:
            return None  # rendering the whole request will say why

    def _record(self, earlier: _Call | None, sequence: Episode, job: Job, reply: Reply, digest: bytes) -> None:
        extends_branch = earlier is not None and self._branches[earlier.branch] is earlier
        if not extends_branch:
            sequence.disown()  # what was sampled before this call is trained in the branch that it leaves
        sequence.add_action(job)
        sequence.messages = [*sequence.messages, reply.message]
        call = _Call(job, sequence, earlier.branch if earlier and extends_branch else len(self._branches))
        self._branches[call.branch : call.branch + 1] = [call]
        self._calls[_extended(digest, reply.message, [])] = call
        self._last = sequence


def _digests(request: ChatRequest) -> list[bytes]:
    """Of the tools and the messages, up to each one."""
    digests = [json.dumps(request.tools, sort_keys=True).encode()]
    for message, images in zip(request.messages, request.images, strict=True):
        digests.append(_extended(digests[-1], message, images))
    return digests[1:]


def _extended(digest: bytes, message: ChatMessage, images: list[bytes]) -> bytes:
    """Clients drop a reply's reasoning, strip its text, and write its calls in their own way. None of that counts."""
    text = message["content"]
    if message["role"] == "assistant":
        text = THINK_BLOCK.sub("", text, count=1).strip()
    calls = [call["function"] for call in message.get("tool_calls", ())]
    fields = json.dumps([message["role"], text, calls], sort_keys=True).encode()
    return hashlib.sha256(b"".join([digest, fields, *images])).digest()


def _with_names(replies: list[ChatMessage], answer: ChatMessage) -> list[ChatMessage]:
    """A tool's result need not name its tool, but some templates write the name."""
    names = {call.get("id"): call["function"]["name"] for call in answer.get("tool_calls", ())}
    return [
        {"name": names.get(each.get("tool_call_id"), "unknown"), "tool_call_id": "call00000"} | each
        if each["role"] == "tool"
        else each
        for each in replies
    ]
