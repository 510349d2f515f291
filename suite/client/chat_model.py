"""A model behind the endpoint: from a request's messages to tokens, and from sampled tokens to its reply."""

import bisect
import contextlib
import hashlib
import json
import zlib
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from suite.batch.groups import Array
from suite.client.jobs import Job
from suite.client.service import RolloutService
from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data.image_files import ImageFile, checked_size, store
from suite.data.image_processor import ImageProcessor
from suite.data.messages import ChatMessage, turn
from suite.data.row_images import ShownImages
from suite.data.row_notices import RowError
from suite.data.tokenizer import Tokenizer
from suite.environments.calls import Schema
from suite.environments.chat_api import ApiError, ChatRequest, Reply, too_long
from suite.environments.dialogue import Dialogue
from suite.rpc.messages import Request

_MOST_DIALOGUES = 256
_LONGEST_MARKUP = 64  # tokens


@dataclass(frozen=True)
class ChatModel:
    name: str
    service: RolloutService
    tokenizer: Tokenizer
    context: int  # the longest sequence
    images: ImageProcessor | str  # or why it takes none
    data: DataSettings
    image_folder: Path
    _dialogues: dict[str, Dialogue] = field(default_factory=dict)  # by the tools

    def dialogue(self, tools: list[Schema]) -> Dialogue:
        if (key := json.dumps(tools)) not in self._dialogues:
            if len(self._dialogues) == _MOST_DIALOGUES:
                self._dialogues.clear()
            try:
                self._dialogues[key] = Dialogue(self.tokenizer, tools)
            except ConfigError as error:
                raise ApiError(str(error), param="tools") from None
        return self._dialogues[key]

    def shown(self, images: Sequence[Sequence[bytes]]) -> ShownImages:
        """Those of some messages."""
        contents = [content for own in images for content in own]
        if not contents:
            return ShownImages()
        if isinstance(self.images, str):
            raise ApiError(f"The request has an image, but {self.images}.", param="messages")
        try:
            return ShownImages.through(self.images, map(self._stored, contents))
        except (OSError, ValueError, SyntaxError, RowError) as error:
            raise ApiError(f"An image cannot be read: {error}", "invalid_image", "messages") from None

    def check_size(self, request: ChatRequest) -> None:
        """Before tokenising megabytes."""
        least = sum(len(message["content"]) for message in request.messages) // self.tokenizer.longest_token
        if least >= self.context:
            raise too_long(least, self.context)

    def render(self, request: ChatRequest, shown: ShownImages) -> Array:
        try:
            return np.array(self.dialogue(request.tools).prompt(request.messages, shown), np.int32)
        except RowError as error:
            raise ApiError(
                f"The model's chat template rejects the messages: {error.detail or error}", param="messages"
            ) from None

    def room(self, request: ChatRequest, prompt: Array, most: int) -> int:
        """The tokens that the reply may have."""
        if len(prompt) >= self.context:
            raise too_long(len(prompt), self.context)
        return min(request.max_tokens or most, most, self.context - len(prompt))

    async def drafts(self, request: ChatRequest, job: Job) -> AsyncGenerator[Reply, None]:
        """Until the job is done: for a stream, ever longer starts of the reply. It is stopped at a stop string."""
        opened, sent = self._opens_reasoning(job), Reply("")
        try:
            while not job.done:
                await job.changed.wait()
                job.changed.clear()
                if job.done or job.stopping:
                    continue
                text = self._draft_text(job.draft)
                if _before_stop(text, request.stop, opened) is not None:
                    self.service.stop(job)
                elif request.stream and not request.may_call:  # a call is only known as one when it is whole
                    reasoning, content = _parted(_settled(text, request.stop), opened)
                    # SentencePiece takes back a whole run of bytes while its last character is incomplete.
                    if content.startswith(sent.content) and reasoning.startswith(sent.reasoning):
                        yield (sent := Reply(content, reasoning))
        finally:
            self.service.stop(job)

    def reply(self, request: ChatRequest, job: Job, first_call: int = 0) -> Reply:
        """Of a job that is done. The job is cut where a stop string ends."""
        opened = self._opens_reasoning(job)
        if not len(tokens := job.completion.tokens):
            raise ApiError("The reply was lost with the replica that was sampling it. Try again.", status=503)
        message = turn("assistant", self._text(tokens))
        if (text := _before_stop(message["content"], request.stop, opened)) is not None:
            job.cut(self._tokens_to_stop(tokens, request.stop, opened))
            message = self._stopped_calls(request, job, first_call) or turn("assistant", text)
        elif request.may_call:
            message, _ = self.dialogue(request.tools).read(tokens.tolist(), first_call)
        reasoning, content = _parted(message["content"], opened)
        return Reply(
            content=content,
            reasoning=reasoning,
            calls=message.get("tool_calls", []),
            finish_reason="tool_calls" if "tool_calls" in message else "length" if job.completion.truncated else "stop",
            prompt_tokens=len(job.request.prompt),
            completion_tokens=len(job.completion.tokens),
        )

    def _stopped_calls(self, request: ChatRequest, job: Job, first_call: int) -> ChatMessage | None:
        """The turn, if it has calls before its stop string, or one that the string closes."""
        if not request.may_call:
            return None
        ended = [*job.completion.tokens.tolist(), self.tokenizer.stop_tokens[0]]
        message, _ = self.dialogue(request.tools).read(ended, first_call)
        if "tool_calls" not in message:
            return None
        stops = [stop.strip() for stop in request.stop if stop.strip()]  # as the content is
        said = _before_stop(message["content"], stops, self._opens_reasoning(job))
        return message if said is None else message | {"content": said.rstrip()}

    def _tokens_to_stop(self, tokens: Array, stops: list[str], opened: bool) -> int:
        """The fewest that hold a stop string."""

        def holds_one(count: int) -> bool:
            return _before_stop(self._draft_text(tokens[:count]), stops, opened) is not None

        return bisect.bisect_left(range(len(tokens)), True, key=holds_one)

    def _text(self, tokens: Array) -> str:
        return self.tokenizer.decode([tokens.tolist()])[0]

    def _draft_text(self, tokens: Array) -> str:
        """Without the start of markup such as gpt-oss's `<|channel|>analysis<|message|>`, which would read as text."""
        template = self.tokenizer.template
        tags = template.marks.think_tags if template else {}
        while tags and _unsure_length(self.tokenizer.spell(tokens[-_LONGEST_MARKUP:].tolist()), tags):
            tokens = tokens[:-1]
        return self._text(tokens)

    def _opens_reasoning(self, job: Job) -> bool:
        return bool(self.tokenizer.opened_reasoning(job.request.prompt))

    def _stored(self, content: bytes) -> ImageFile:
        size = checked_size(content, self.data.image_pixel_limit)
        file = ImageFile(str(store(content, self.image_folder)), hashlib.sha256(content).hexdigest(), size)
        return file.within(self.data.max_pixels)


class Judge:
    """It answers each request on its own. The same request gets the same reply, unless its `seed` differs."""

    def __init__(self, chat: ChatModel, most_tokens: int) -> None:
        self._chat, self._most_tokens, self.model = chat, most_tokens, chat.name

    async def reply(self, request: ChatRequest, choice: int) -> AsyncGenerator[Reply, None]:
        chat = self._chat
        chat.check_size(request)
        shown = chat.shown(request.images)
        prompt = chat.render(request, shown)
        sampling = Request(
            key=0,
            prompt=prompt,
            seeds=[(zlib.crc32(prompt.tobytes()), (request.seed or 0) % 2**32, choice)],
            max_tokens=chat.room(request, prompt, self._most_tokens),
            images=shown.images,
            temperature=1.0 if request.temperature is None else request.temperature,
            watched=request.stream or bool(request.stop),
        )
        job = chat.service.submit(sampling, version=0)
        async with contextlib.aclosing(chat.drafts(request, job)) as drafts:
            async for draft in drafts:
                yield draft
        yield chat.reply(request, job)


def _parted(text: str, opened: bool) -> tuple[str, str]:
    """The reasoning and the content. `opened`: the prompt ends in <think>."""
    if not (opened or text.lstrip().startswith("<think>")):
        return "", text
    reasoning, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), content.lstrip()


def _settled(text: str, stops: list[str]) -> str:
    """Without an end that may yet become a tag, a stop string or another character."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    unsure = _unsure_length(text, ("<think>", "</think>", *stops))
    return text[: len(text) - unsure].rstrip()


def _unsure_length(text: str, marks: Iterable[str]) -> int:
    """Of the longest end of the text that is the start of a mark."""
    return max(size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size]))


def _before_stop(text: str, stops: list[str], opened: bool) -> str | None:
    """None if there is no stop string. One in the reasoning does not count."""
    start = len(text) - len(_parted(text, opened)[1])
    places = [place for stop in stops if (place := text.find(stop, start)) >= 0]
    return text[: min(places)] if places else None
