"""Finding a row's images, in whichever form it has them. No file is read here."""

import re
from dataclasses import dataclass, field
from typing import Any

from suite.data.columns import KNOWN, NEGATIVE, POSITIVE, Columns, canonical, is_blank, structured
from suite.data.image_text import MARK
from suite.data.row_notices import RowError, brief

ImageSource = str | bytes  # a path, an address or a data URL; or a file's content

# Until a row is tokenised, an image whose place is known stands in its text by its number.
NUMBERED = re.compile("\ue000(\\d+)\ue001")

_IMAGE_PARTS = ("image", "image_url", "input_image")
_OTHER_MEDIA = re.compile(r"(input_)?(video|audio)(s|_url)?")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")  # the first that has a value
_PART_IN_TEXT = re.compile(r"""["']type["']\s*:\s*["'](input_)?(image|video|audio)""")


@dataclass
class ImageCells:
    sources: list[ImageSource] = field(default_factory=list)  # by number
    listed: list[int] = field(default_factory=list)  # those of the `images` column, which the row's marks stand for

    @classmethod
    def lift(cls, row: Columns) -> "ImageCells":
        """Take the images out of the row, and leave marks."""
        if media := row.find("videos", "video", "audios", "audio"):
            raise RowError(f"it has `{media[0]}`, and video and audio are not supported; remove the column")
        cells = cls()
        names = row.find("images", "image", "image_url", "image_path")
        cells.listed = cells._add_all(row.take(*names)) if names else []
        for name in names[1:]:
            row.take(name)
        for aliases, name in ((POSITIVE, "positive_images"), (NEGATIVE, "negative_images")):
            if row.find(name):
                cells._number_marks(row, aliases, cells._add_all(row.take(name)))
        row.rewrite(KNOWN, cells._without_images)
        return cells

    def _add(self, item: Any) -> int:
        source = item
        while isinstance(source, dict):
            source = next((source[key] for key in _SOURCE_KEYS if not is_blank(source.get(key))), None)
        if not isinstance(source, str | bytes):
            raise RowError("one of its images is no path, address or file content", brief(item))
        self.sources.append(source)
        return len(self.sources) - 1

    def _add_all(self, cell: Any) -> list[int]:
        cell = structured(cell)
        if not isinstance(cell, list):
            return [self._add(cell)]
        return [number for item in cell for number in self._add_all(item)]

    def _number_marks(self, row: Columns, aliases: tuple[str, ...], numbers: list[int]) -> None:
        """ms-swift lists the images of a row's documents in columns of their own."""
        waiting = list(numbers)

        def numbered(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(numbered, value))
            if isinstance(value, dict):
                return {key: numbered(item) for key, item in value.items()}
            while isinstance(value, str) and MARK in value and waiting:
                value = value.replace(MARK, numbered_mark(waiting.pop(0)), 1)
            return value

        row.rewrite(aliases, numbered)
        if waiting:
            raise miscounted(len(numbers) - len(waiting), len(numbers))

    def _without_images(self, value: Any) -> Any:
        """A content part becomes one of text, and a cell that is itself an image becomes a mark."""
        if isinstance(value, str):
            parsed = structured(value) if _PART_IN_TEXT.search(value) else value
            return value if isinstance(parsed, str) else self._without_images(parsed)
        if isinstance(value, list):
            return list(map(self._without_images, value))
        if not isinstance(value, dict):
            return value
        kind = canonical(str(value.get("type")))
        if _OTHER_MEDIA.fullmatch(kind):
            raise RowError(f"a message has a part of type `{kind}`, and video and audio are not supported; remove it")
        has_source = not all(is_blank(value.get(key)) for key in _SOURCE_KEYS)
        if kind in _IMAGE_PARTS:
            return {"type": "text", "text": numbered_mark(self._add(value)) if has_source else MARK}
        if value.keys() == {"bytes", "path"} and has_source:
            return numbered_mark(self._add(value))
        if value.keys() & {"role", "from"}:
            return {key: self._without_images(item) if key in ("content", "value") else item for key, item in value.items()}
        return value


def numbered_mark(number: int) -> str:
    return f"\ue000{number}\ue001"


def miscounted(marks: int, images: int) -> RowError:
    reason = f"its {MARK} marks and its images differ in number; give each image one mark"
    return RowError(reason, f"{marks} marks, {images} images")
