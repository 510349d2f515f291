"""Images in a chat's text. A message marks their places in its content, and lists their texts under `images`."""

from typing import Any, NamedTuple

from suite.data.row_notices import RowError

MARK = "<image>"


class ImageText(NamedTuple):
    token: str  # what a chat template writes for an image
    expanded: str  # and what the processor puts in its place


def as_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The form in which chat templates take images."""
    if not message.get("images"):
        return message
    parts = []
    for number, text in enumerate(message["content"].split(MARK, len(message["images"]))):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def expand(rendered: str, messages: list[dict[str, Any]]) -> str:
    """Do what the processor does before it tokenises."""
    done = []
    for token, expanded in (image for message in messages for image in message.get("images", ())):
        before, found, rendered = rendered.partition(token)
        if not found:
            raise RowError(f"the chat template writes no {token} for its images; set `chat_template`")
        done += [before, expanded]
    return "".join([*done, rendered])
