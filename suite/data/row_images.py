"""A row's images: from their files and `<image>` marks to references among an example's tokens."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from suite.batch.groups import Array, Branch, Example, Image
from suite.data.image_processor import ImageProcessor, Size, decode
from suite.data.image_text import MARK, ImageText
from suite.data.messages import ChatMessage
from suite.data.row_notices import RowError, brief
from suite.data.rows import Chat, Pair


@dataclass(frozen=True)
class ShownImages:
    """In the order of their marks."""

    images: tuple[Image, ...]
    texts: tuple[ImageText, ...]
    token: int  # the model's, for an image's features

    @classmethod
    def read(cls, paths: Any, folder: Path, processor: ImageProcessor, max_pixels: int | None) -> "ShownImages":
        """Paths are relative to `folder` or the working folder."""
        found = [
            _refer(path, folder, processor, max_pixels) for path in (paths if isinstance(paths, list) else [paths])
        ]
        images, texts = zip(*found, strict=True)
        return cls(images, texts, processor.tower.image_token)

    @classmethod
    def through(cls, processor: ImageProcessor, images: tuple[Image, ...]) -> "ShownImages":
        """The same pictures, as this processor's model sees them."""
        own, texts = zip(*(processor.refer(image.path, image.digest, image.size) for image in images), strict=True)
        return cls(own, texts, processor.tower.image_token)

    def in_record(self, record: Any) -> Any:
        """What a reader of rows gave, with the images in its chats."""
        match record:
            case Chat():
                return replace(record, messages=self.in_messages(record.messages), text=None, completes=False)
            case (Chat() as chat, other):
                return self.in_record(chat), other
            case Pair():
                return replace(record, chosen=self.in_record(record.chosen), rejected=self.in_record(record.rejected))
        raise RowError("it has images, and only chats and prompts can; remove them")

    def in_messages(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        counts = [message["content"].count(MARK) for message in messages]
        if sum(counts) != len(self.images):
            detail = f"{sum(counts)} marks, {len(self.images)} images"
            raise RowError(f"its {MARK} marks and its images differ in number; give each image one mark", detail)
        texts = iter(self.texts)
        return [
            message | {"images": [next(texts) for _ in range(count)]} if count else message
            for message, count in zip(messages, counts, strict=True)
        ]

    def in_example(self, example: Example) -> Example:
        prefix, branches = example.group.prefix, example.group.branches
        marked = [self.marked(np.concatenate([prefix, branch.tokens])) for branch in branches] or [self.marked(prefix)]
        tails = [tokens[len(prefix) :] for tokens in marked]
        group = structs.replace(
            example.group,
            prefix=marked[0][: len(prefix)],
            branches=[Branch(tail, branch.scored & (tail >= 0)) for tail, branch in zip(tails, branches, strict=False)],
            images=self.images,
        )
        prompt = example.prompt
        if isinstance(prompt, list):
            prompt = [{key: value for key, value in message.items() if key != "images"} for message in prompt]
        return structs.replace(example, group=group, prompt=prompt)

    def marked(self, tokens: Array) -> Array:
        """A whole sequence, with each image's mark in place of the model's image token."""
        marks = np.repeat([image.mark for image in self.images], [image.tokens for image in self.images])
        places = np.flatnonzero(tokens == self.token)
        if len(places) != len(marks):
            reason = "its tokens do not hold its images whole; raise `max_length`, or check the chat template"
            raise RowError(reason, f"{len(places)} of {len(marks)} image tokens")
        tokens = tokens.copy()
        tokens[places] = marks
        return tokens


def _refer(name: Any, folder: Path, processor: ImageProcessor, max_pixels: int | None) -> tuple[Image, ImageText]:
    if not isinstance(name, str):
        raise RowError("one of its images is not a path", brief(name))
    try:
        path = folder / name if (folder / name).exists() else Path(name).absolute()
        content = path.read_bytes()
        size = _within(decode(content).size, max_pixels)
        return processor.refer(str(path), hashlib.sha256(content).hexdigest(), size)
    except (OSError, ValueError) as error:
        raise RowError("one of its images cannot be read", f"{brief(name)}: {brief(str(error))}") from None


def _within(size: Size, max_pixels: int | None) -> Size:
    width, height = size
    if max_pixels is None or width * height <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (width * height))
    return max(1, int(width * scale)), max(1, int(height * scale))
