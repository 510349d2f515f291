"""Finding a row's images, in whichever form it has them. No file is read here."""

import re
from dataclasses import dataclass, field
from typing import Any

from suite.data.columns import KNOWN, NEGATIVE, POSITIVE, Columns, is_blank, structured
from suite.data.image_text import MARK
from suite.data.messages import as_turns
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
    has_parts: bool = False

    def __bool__(self) -> bool:
        return bool(self.sources) or self.has_parts

    @classmethod
    def lift(cls, row: Columns) -> "ImageCells":
        """Take the images out of the row, and leave marks."""
        if media := row.find("videos", "video", "audios", "audio"):
            raise RowError(f"it has `{media[0]}`, and video and audio are not supported; remove the column")
        cells = cls()
        if row.find("images", "image"):
            cells.listed = cells._add_all(row.take(*row.find("images", "image")))
        for aliases, name in ((POSITIVE, "positive_images"), (NEGATIVE, "negative_images")):
            if row.find(name):
                cells._number_marks(row, aliases, cells._add_all(row.take(name)))
        row.rewrite(KNOWN, cells._without_images)
        if cells.sources:  # no pixels may reach the token cache
            row.rewrite(("images", "image", "positive_images", "negative_images"), lambda _: None)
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

    def _without_images(self, cell: Any) -> Any:
        """The images in a chat's messages become marks, and so does a document that is itself an image."""
        if isinstance(cell, str) and _PART_IN_TEXT.search(cell):
            cell = as_turns(cell) or cell
        if isinstance(cell, list):
            return list(map(self._without_images, cell))
        if not isinstance(cell, dict):
            return cell
        if cell.keys() == {"bytes", "path"}:
            return numbered_mark(self._add(cell))
        parts = cell.get("content")
        if "role" not in cell or not isinstance(parts, list):
            return cell
        is_data = cell["role"] == "tool" and not all(_kind(part) in ("text", *_IMAGE_PARTS) for part in parts)
        return cell if is_data else cell | {"content": list(map(self._as_text_part, parts))}

    def _as_text_part(self, part: Any) -> Any:
        if _OTHER_MEDIA.fullmatch(kind := _kind(part)):
            raise RowError(f"a message has a part of type `{kind}`, and video and audio are not supported; remove it")
        if kind not in _IMAGE_PARTS:
            return part
        self.has_parts = True
        has_source = not all(is_blank(part.get(key)) for key in _SOURCE_KEYS)
        return {"type": "text", "text": numbered_mark(self._add(part)) if has_source else MARK}


def _kind(part: Any) -> str:
    return str(part.get("type")).lower() if isinstance(part, dict) else ""


def numbered_mark(number: int) -> str:
    return f"\ue000{number}\ue001"


def miscounted(marks: int, images: int) -> RowError:
    reason = f"its {MARK} marks and its images differ in number; give each image one mark"
    return RowError(reason, f"{marks} marks, {images} images")
