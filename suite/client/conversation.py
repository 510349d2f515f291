"""One episode of an agent, as the endpoint sees it: the exact tokens of each call, and which calls continue which."""

import contextlib
import copy
import hashlib
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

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


@dataclass(eq=False)
class _Call:
    """One choice of one request."""

    number: int
    digest: bytes  # of the request's tools and messages
    earlier: "_Call | None"  # the call that it continues
    sequence: Episode  # up to its reply; once it is recorded, with that
    job: Job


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
        self._calls: dict[bytes, list[_Call]] = {}  # by the digest of their messages, with the reply
        self._branches: list[_Call] = []  # the last call of each
        self._streams: dict[_Call, ChatRequest] = {}  # of which the agent has been sent only a part
        self._turns = self._choices = self._tool_calls = self._tokens = 0
        self.out_of_turns = self.out_of_tokens = False

    async def episode(self) -> Episode:
        """Call it once the agent has returned. Its messages are those of the branch that had the last call."""
        for call in list(self._streams):  # the agent left these midway, and may have acted on what it had read
            self._chat.service.stop(call.job)
            await call.job.wait()
            length = len(call.job.completion.tokens)  # 0 if its replica was lost
            if (request := self._streams.pop(call, None)) and length:
                call.job.cut(length)  # the agent chose this end, so it does not count as cut off
                self._record(call, request)
        last = max(self._branches, key=lambda call: call.number, default=None)
        episode = merged([call.sequence for call in self._branches], main=last.sequence if last else None)
        truncated = episode.truncated or self.out_of_tokens
        return replace(episode, calls=self._tool_calls, out_of_turns=self.out_of_turns, truncated=truncated)

    async def reply(self, request: ChatRequest, choice: int) -> AsyncGenerator[Reply, None]:
        call = self._submit(request, choice)
        async with contextlib.aclosing(self._chat.drafts(request, call.job)) as drafts:
            async for draft in drafts:
                self._streams[call] = request
                yield draft
        self._streams.pop(call, None)
        yield self._record(call, request)

    def _submit(self, request: ChatRequest, choice: int) -> _Call:
        is_new_turn = choice == 0
        try:
            if is_new_turn:
                self._check_turns()
            tokens_left = self._tokens_left()
            self._chat.check_size(request)
            digests = _digests(request)
            earlier, sequence = self._continued(request, digests) or (None, self._begun(request))
            room = self._chat.room(request, sequence.tokens, tokens_left)
        except ApiError as error:
            self.out_of_tokens |= error.code in ("context_length_exceeded", "episode_length_exceeded")
            raise
        self.out_of_tokens = False  # the agent has shortened its history
        sampling = Request(
            key=0,
            prompt=sequence.tokens,
            seeds=[(*self._seed, self._choices)],
            max_tokens=room,
            images=sequence.images,
            temperature=self._temperature,
            is_turn=True,
            watched=request.stream or bool(request.stop),
        )
        job = self._chat.service.submit(sampling, self._version, after=earlier.job if earlier else None)
        self._turns += is_new_turn
        self._choices += 1
        return _Call(self._choices, digests[-1], earlier, sequence, job)

    def _check_turns(self) -> None:
        if self._turns == self._settings.max_turns:
            self.out_of_turns = True
            raise ApiError(f"This episode has used its `max_turns: {self._turns}`.", "max_turns_exceeded")

    def _tokens_left(self) -> int:
        most = self._settings.max_completion_length
        used = self._tokens + sum(len(call.job.draft) for call in self._streams)
        if used >= most:
            raise ApiError(f"This episode has sampled its `max_completion_length: {most}`.", "episode_length_exceeded")
        return most - used

    def _begun(self, request: ChatRequest) -> Episode:
        shown = self._chat.shown(request.images)
        sequence = Episode(prompt=request.messages, tools=request.tools, images=shown.images)
        sequence.add_observation(self._chat.render(request, shown))
        return sequence

    def _continued(self, request: ChatRequest, digests: list[bytes]) -> tuple[_Call, Episode] | None:
        """The call whose reply is the request's last turn of the model, and that sequence with what follows."""
        turns = [index for index, message in enumerate(request.messages) if message["role"] == "assistant"]
        if not turns or turns[-1] == len(digests) - 1 or digests[turns[-1]] not in self._calls:
            return None
        answer, following = request.messages[turns[-1]], slice(turns[-1] + 1, None)
        # Replies with the same text may differ in their reasoning. If the client has dropped that, the latest is taken.
        reasoning = answer.get("reasoning_content")
        alike = reversed(self._calls[digests[turns[-1]]])
        call = max(alike, key=lambda each: each.sequence.messages[-1].get("reasoning_content") == reasoning)
        replies = _with_names(request.messages[following], answer)
        shown = self._chat.shown(request.images[following])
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
            return None  # the whole request is rendered instead, which works or says why not

    def _record(self, call: _Call, request: ChatRequest) -> Reply:
        reply = self._chat.reply(request, call.job, first_call=100 * call.number % 100_000)
        if call.earlier and call.earlier in self._branches:
            self._branches[self._branches.index(call.earlier)] = call
        else:
            call.sequence.disown()  # what was sampled before this call is trained in the branch that it leaves
            self._branches.append(call)
        call.sequence.add_action(call.job)
        call.sequence.messages = [*call.sequence.messages, reply.message]
        self._calls.setdefault(_extended(call.digest, reply.message, []), []).append(call)
        self._tokens += len(call.job.completion.tokens)
        self._tool_calls += len(reply.calls)
        return reply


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
