"""What a tool or an environment returns, as text and image files. This runs in its own process."""

import hashlib
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from suite.data.image_files import ImageFile, store
from suite.data.image_processor import decode
from suite.data.image_text import MARK


class Content(NamedTuple):
    text: str  # with a mark for each image
    images: tuple[ImageFile, ...] = ()

    @classmethod
    def received(cls, fields: Sequence[Any]) -> "Content":
        """From JSON."""
        text, images = fields
        return cls(text, tuple(ImageFile(path, digest, tuple(size)) for path, digest, size in images))


def content_of(value: Any, folder: Path) -> Content:
    """A PIL image, or a list with some among texts or content parts, is shown. Anything else is text or JSON."""
    parts = [_unwrapped(part) for part in (value if isinstance(value, list | tuple) else [value])]
    if not any(map(_is_image, parts)):
        return Content(_text(value))
    text = "".join(MARK if _is_image(part) else defused(_text(part)) for part in parts)
    return Content(text, tuple(_stored(part, folder) for part in parts if _is_image(part)))


def defused(text: str) -> str:
    """Text that stands beside images must not read as a mark."""
    return text.replace(MARK, "<image >")


def _unwrapped(part: Any) -> Any:
    return part.get(part["type"], part) if isinstance(part, dict) and part.get("type") in ("text", "image") else part


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever made an image has imported it
    return pillow is not None and isinstance(value, pillow.Image)


def _stored(picture: Any, folder: Path) -> ImageFile:
    file = io.BytesIO()
    exif = picture.getexif()
    (picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr", "F") else picture).save(file, "PNG", exif=exif)
    content = file.getvalue()
    return ImageFile(str(store(content, folder)), hashlib.sha256(content).hexdigest(), decode(content).size)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
