"""OpenAI's chat completions: reading a request, and writing replies and errors."""

import base64
import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from suite.data.image_text import MARK
from suite.data.lines import check_value
from suite.data.messages import ChatMessage, read_messages
from suite.data.row_notices import RowError
from suite.environments.calls import Schema
from suite.environments.observations import defused

_Count = Annotated[int, Meta(ge=1)]
_Word = Annotated[str, Meta(min_length=1)]


class ApiError(Exception):
    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_long(tokens: int, most: int) -> ApiError:
    """In OpenAI's words, by which agent frameworks know to shorten the history."""
    problem = (
        f"This model's maximum context length is {most} tokens. However, your messages resulted in {tokens} tokens"
    )
    return ApiError(f"{problem}. Please reduce the length of the messages.", "context_length_exceeded", "messages")


class _Function(Struct, omit_defaults=True):
    name: _Word
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    """Other fields are let pass, since clients send many that change nothing here."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    stop: _Word | list[_Word] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: list[ChatMessage]  # with a mark for each image
    images: list[list[bytes]]  # of each message
    tools: list[Schema]
    may_call: bool
    stop: list[str]
    max_tokens: int | None
    choices: int
    temperature: float | None
    seed: int | None
    stream: bool
    streams_usage: bool


@dataclass
class Reply:
    """One choice, so far or in the end."""

    content: str
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # with their arguments as objects
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def message(self) -> ChatMessage:
        """As templates and rewards read it."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in more.items() if value}

    def as_sent(self) -> dict[str, Any]:
        message = self.message
        if self.calls:
            message |= {"content": self.content or None, "tool_calls": list(map(_with_text_arguments, self.calls))}
        return message

    def since(self, earlier: "Reply") -> dict[str, Any]:
        """The delta of a stream."""
        delta = {
            "content": self.content[len(earlier.content) :],
            "reasoning_content": self.reasoning[len(earlier.reasoning) :],
            "tool_calls": [_with_text_arguments(call) | {"index": index} for index, call in enumerate(self.calls)],
        }
        return {key: value for key, value in delta.items() if value}


def read_request(data: bytes) -> ChatRequest:
    try:
        value = msgspec.json.decode(data)
        check_value(value)
        body = msgspec.convert(value, _Body)
        shows_images = any(_is_image(part) for each in body.messages for part in _parts(each))
        lifted = [_without_images(message, shows_images) for message in body.messages]
        messages = [read_messages([message], notes=[]) for message, _ in lifted]
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise ApiError(f"The request is not valid: {error}.") from None
    except RowError as error:
        raise ApiError(f"The request is not valid: {error.reason}. {error.detail}".strip(), param="messages") from None
    if any(len(each) != 1 for each in messages):
        raise ApiError("Each message needs a `role` and a `content`.", param="messages")
    return ChatRequest(
        messages=[message for (message,) in messages],
        images=[images for _, images in lifted],
        tools=[{"type": "function", "function": msgspec.to_builtins(tool.function)} for tool in body.tools or ()],
        may_call=bool(body.tools) and body.tool_choice != "none",
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        choices=body.n or 1,
        temperature=body.temperature,
        seed=body.seed,
        stream=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def usage(replies: list[Reply]) -> dict[str, int]:
    prompt, completion = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [] if content is None else [{"type": "text", "text": content}]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _without_images(message: dict[str, Any], shows_images: bool) -> tuple[dict[str, Any], list[bytes]]:
    """Each becomes a mark. Beside them, text must not read as one."""
    if message.get("role") == "assistant" and message.get("content") is None:
        return message | {"content": ""}, []
    if not shows_images:
        return message, []
    parts = []
    for part in _parts(message):
        if _is_image(part):
            part = {"type": "text", "text": MARK}
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            part = part | {"text": defused(part["text"])}
        parts.append(part)
    return message | {"content": parts}, [_image_bytes(part) for part in _parts(message) if _is_image(part)]


def _image_bytes(part: dict[str, Any]) -> bytes:
    """The endpoint fetches no address, and reads no file."""
    given = part.get("image_url")
    address = given.get("url") if isinstance(given, dict) else given
    try:
        if isinstance(address, str) and address.startswith("data:"):
            return base64.b64decode(address.partition(",")[2])
    except ValueError:
        pass
    raise ApiError("An image must be given as a data URL in base64.", "invalid_image_url", "messages")


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {
        "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    }
