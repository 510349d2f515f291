"""A row's images: from their marks in its text to references among an example's tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from suite.batch.groups import Array, Branch, Image
from suite.data.image_cells import NUMBERED, ImageCells, miscounted, numbered_mark
from suite.data.image_files import ImageFile, ImageFinder
from suite.data.image_processor import ImageProcessor
from suite.data.image_text import MARK, ImageText
from suite.data.messages import ChatMessage, turn
from suite.data.row_notices import RowError
from suite.data.rows import Chat, Retrieval
from suite.data.template import ChatTemplate

_EDGE = "hetsuiteedge7f3a"


@dataclass(frozen=True)
class ShownImages:
    """One sequence's, in the order of their marks."""

    images: tuple[Image, ...] = ()
    texts: tuple[ImageText, ...] = ()
    token: int | None = None  # the model's, for an image's features

    @classmethod
    def through(cls, processor: ImageProcessor, files: Iterable[Image | ImageFile]) -> "ShownImages":
        """As this processor's model sees them."""
        try:
            found = [processor.refer(file.path, file.digest, (file.size[0], file.size[1])) for file in files]
        except ValueError as error:
            raise RowError("the model's processor refuses the size of one of its images", str(error)) from None
        return cls(tuple(image for image, _ in found), tuple(text for _, text in found), processor.tower.image_token)

    def in_messages(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """For the chat template to write."""
        if not self.images:
            return messages
        counts = [message["content"].count(MARK) for message in messages]
        if sum(counts) != len(self.images):
            raise miscounted(sum(counts), len(self.images))
        texts = iter(self.texts)
        return [
            message | {"images": [next(texts) for _ in range(count)]} if count else message
            for message, count in zip(messages, counts, strict=True)
        ]

    def in_text(self, text: str, template: ChatTemplate | None) -> str:
        """With each mark written out as the template would write it in a user's turn."""
        first, *rest = text.split(MARK, len(self.texts))
        return first + "".join(_written(image, template) + after for image, after in zip(self.texts, rest, strict=True))

    def in_branch(self, branch: Branch) -> Branch:
        if self.token is None:
            return branch
        tokens = self.marked(branch.tokens)
        return Branch(tokens, branch.scored & (tokens >= 0))

    def marked(self, tokens: Array) -> Array:
        """A whole sequence, with each image's mark in place of the model's image token."""
        marks = [image.mark for image in self.images for _ in range(image.tokens)]
        places = np.flatnonzero(tokens == self.token)
        if len(places) != len(marks):
            reason = "its tokens do not match its images; check its text for the model's image token, and the template"
            raise RowError(reason, f"{len(places)} image tokens, not {len(marks)}")
        tokens = tokens.copy()
        tokens[places] = marks
        return tokens


class RowImages:
    """Without a processor it changes nothing, and `<image>` is only text."""

    def __init__(self, cells: ImageCells, finder: ImageFinder, processor: ImageProcessor | None) -> None:
        self._listed, self._processor = cells.listed, processor
        self._files = [finder.find(source) for source in cells.sources]
        self.shown: tuple[Image, ...] = ()  # the first sequence's in their order, and then any others

    def __bool__(self) -> bool:
        return bool(self._files)

    def in_chat(self, chat: Chat) -> tuple[Chat, ShownImages]:
        if not self._processor:
            return chat, ShownImages()
        first_question = next(index for index, message in enumerate(chat.messages) if message["role"] == "user")
        texts, shown = self._show(self._numbered([message["content"] for message in chat.messages], first_question))
        if not shown.images:
            return chat, shown
        messages = [message | {"content": text} for message, text in zip(chat.messages, texts, strict=True)]
        return replace(chat, messages=shown.in_messages(messages), text=None, completes=False), shown

    def in_retrieval(self, row: Retrieval) -> Retrieval:
        """Its texts are then each for `in_text`."""
        if not self._processor:
            return row
        query, *documents = self._numbered([row.query, *row.positives, *row.negatives], unmarked_to=0)
        count = len(row.positives)
        return replace(row, query=query, positives=documents[:count], negatives=documents[count:])

    def in_text(self, text: str, template: ChatTemplate | None) -> tuple[str, ShownImages]:
        if not self._processor:
            return text, ShownImages()
        (marked,), shown = self._show([text])
        return shown.in_text(marked, template), shown

    def _numbered(self, texts: list[str], unmarked_to: int) -> list[str]:
        """Give the bare marks the images of the `images` column. Without any mark, those open one of the texts."""
        marks = sum(text.count(MARK) for text in texts)
        if not marks:
            opening = "".join(map(numbered_mark, self._listed))
            return [opening + text if index == unmarked_to else text for index, text in enumerate(texts)]
        if marks != len(self._listed):
            raise miscounted(marks, len(self._listed))
        numbers = iter(self._listed)
        splits = (text.split(MARK) for text in texts)
        return [first + "".join(numbered_mark(next(numbers)) + after for after in rest) for first, *rest in splits]

    def _show(self, texts: list[str]) -> tuple[list[str], ShownImages]:
        assert self._processor
        numbers = [int(number) for text in texts for number in NUMBERED.findall(text)] if self._files else []
        shown = ShownImages.through(self._processor, [self._files[number] for number in numbers])
        further = [image for image in shown.images if image not in self.shown]
        self.shown = (*self.shown, *further)
        return [NUMBERED.sub(MARK, text) for text in texts] if numbers else texts, shown


def _written(image: ImageText, template: ChatTemplate | None) -> str:
    if template is None:
        return image.expanded
    question = turn("user", f"{_EDGE}{MARK}{_EDGE}") | {"images": [image]}
    return template.render(Chat([question]), generation_prompt=True).split(_EDGE)[1]
