"""From what a row or a tool gives as an image to a file that every worker can read."""

import base64
import hashlib
import http.client
import io
import math
import urllib.request
import uuid
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from suite.common.errors import ConfigError
from suite.common.scratch import in_queued_job, user_cache
from suite.config.data import DataSettings
from suite.data.image_cells import ImageSource
from suite.data.image_processor import Size, decode
from suite.data.row_notices import RowError, brief

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MOST_BYTES = 2**28
_FETCH_SECONDS = 30

FileState = tuple[str, int, int]  # a path, with its file's size and time of change, or -1 where there is none


class ImageFile(NamedTuple):
    path: str
    digest: str
    size: Size

    def within(self, max_pixels: int | None) -> "ImageFile":
        width, height = self.size
        if max_pixels is None or width * height <= max_pixels:
            return self
        scale = math.sqrt(max_pixels / (width * height))
        return self._replace(size=(max(1, int(width * scale)), max(1, int(height * scale))))


@dataclass
class ImageFinder:
    settings: DataSettings
    folder: Path  # that of the data file
    consulted: list[FileState] = field(default_factory=list)  # what the token cache depends on

    def find(self, source: ImageSource) -> ImageFile:
        name = "its content" if isinstance(source, bytes) else brief(source)
        try:
            path, content = self._read(source)
            size = checked_size(content, self.settings.image_pixel_limit)
        except (OSError, ValueError, SyntaxError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise RowError("one of its images cannot be read; mend the file", f"{name}: {cause[:100]}") from None
        if not path:
            path = store(content, user_cache() / "images")
            self.consulted.append(file_state(str(path)))
        return ImageFile(str(path), hashlib.sha256(content).hexdigest(), size).within(self.settings.max_pixels)

    def _read(self, source: ImageSource) -> tuple[Path | None, bytes]:
        """The file, if the image has one, and the content."""
        if isinstance(source, bytes):
            return None, source
        source = source.strip()
        if source.startswith("data:"):
            return None, base64.b64decode(source.partition(",")[2])
        if source.startswith(("iVBORw0KGgo", "/9j/", "UklGR")):  # PNG, JPEG and WebP in base64
            return None, base64.b64decode(source)
        path = self._fetched(source) if source.lower().startswith(("http://", "https://")) else self._located(source)
        with path.open("rb") as file:
            return path, file.read(_MOST_BYTES)

    def _located(self, name: str) -> Path:
        name = name.removeprefix("file://")
        spellings = dict.fromkeys([name, name.replace("\\", "/")])
        for path in (base / Path(each).expanduser() for each in spellings for base in (self.folder, Path.cwd())):
            self.consulted.append(file_state(str(path)))
            if path.is_file():
                return path
        raise RowError("one of its images is missing; give its path from the data file's folder", brief(name))

    def _fetched(self, address: str) -> Path:
        if not self.settings.fetch_images:
            raise RowError("one of its images is a web address; set `fetch_images: true`", brief(address))
        path = user_cache() / "images" / f"fetched-{hashlib.sha256(address.encode()).hexdigest()}"
        try:
            if not path.exists() and not in_queued_job():
                with urllib.request.urlopen(address, timeout=_FETCH_SECONDS) as reply:
                    content = reply.read(_MOST_BYTES)
                checked_size(content, self.settings.image_pixel_limit)  # an error page must not be kept
                _write(path, content)
        finally:
            self.consulted.append(file_state(str(path)))
        return path


def file_state(path: str) -> FileState:
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return path, -1, -1
    return path, found.st_size, found.st_mtime_ns


def store(content: bytes, folder: Path) -> Path:
    """Under a name that its content gives."""
    path = folder / hashlib.sha256(content).hexdigest()
    if not path.exists():
        _write(path, content)
    return path


def _write(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"An image cannot be written to {path.parent}: {error.strerror}. Make room there.") from None


def checked_size(content: bytes, limit: int) -> Size:
    """Upright. All of the image is decoded, since a cut file shows only then."""
    import PIL.Image

    too_large = f"one of its images has over {limit:,} pixels; scale it down, or raise `image_pixel_limit`"
    with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
        try:
            width, height = PIL.Image.open(io.BytesIO(content), formats=_FORMATS).size
        except PIL.Image.DecompressionBombError:
            raise RowError(too_large) from None
        except PIL.UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
        if width * height > limit:
            raise RowError(too_large, f"{width} x {height}")
        return decode(content).size
