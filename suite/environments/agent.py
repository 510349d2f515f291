"""The user's agent, inside the process that runs it."""

import asyncio
import base64
import functools
import inspect
import io
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from suite.batch.groups import Image
from suite.common.errors import ConfigError, RunError
from suite.data.image_text import MARK
from suite.plugins.loading import check_offered, declared, is_finite_number, load

OFFERED = ("base_url", "api_key", "model", "prompt", "seed")

_threads = ThreadPoolExecutor(1 << 16)  # a plain agent mostly waits for the model, so each episode gets one


@functools.cache
def load_agent(spec: str) -> Callable[..., Any]:
    function = load("agent", spec)
    if not callable(function) or inspect.isclass(function):
        raise ConfigError(
            f"`agent`: {spec} is not a function. Write one that takes `base_url`, `api_key` and `prompt`."
        )
    return function


def prepare_agent(spec: str) -> None:
    load_agent(spec)


def check_keywords(spec: str, columns: list[str]) -> None:
    check_offered(load_agent(spec), [*OFFERED, *columns], f"`agent`: {spec}", "an agent")


async def play(spec: str, keywords: dict[str, Any], images: list[Any]) -> tuple[float | None, str | None]:
    """The episode's reward; or, if the agent raised, the traceback."""
    function = load_agent(spec)
    call = functools.partial(
        function, **declared(function, keywords | {"prompt": _with_images(keywords["prompt"], images)})
    )
    try:
        if inspect.iscoroutinefunction(function):
            reward = await call()
        else:
            reward = await asyncio.get_running_loop().run_in_executor(_threads, call)
        if inspect.isawaitable(reward):
            reward = await reward
    except (Exception, SystemExit) as error:
        return None, "".join(traceback.format_exception(error)).rstrip()
    if reward is not None and not is_finite_number(reward):
        raise RunError(f"it returned {reward!r:.200}. Return a finite reward, or None.")
    return None if reward is None else float(reward), None


def _with_images(messages: list[dict[str, Any]], images: list[Any]) -> list[dict[str, Any]]:
    """Each mark becomes a content part, as OpenAI's API takes it."""
    if not images:
        return messages
    addresses = map(_address, msgspec.convert(images, list[Image]))

    def parts(text: str) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for number, piece in enumerate(text.split(MARK)):
            found += [{"type": "image_url", "image_url": {"url": next(addresses)}}] if number else []
            found += [{"type": "text", "text": piece}] if piece else []
        return found

    return [each | {"content": parts(each["content"])} if MARK in each["content"] else each for each in messages]


def _address(image: Image) -> str:
    from suite.data.image_processor import read_image

    read_image(image).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
