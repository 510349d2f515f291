"""The model's own processor, on Pillow alone: the text that stands for an image, and the tower's inputs."""

import functools
import hashlib
import inspect
import io
import json
import math
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from suite.batch.groups import Image
from suite.common.errors import ConfigError
from suite.data.image_text import ImageText
from suite.models.tower import PROCESSOR_FILES, Tower

if TYPE_CHECKING:
    import PIL.Image

Size = tuple[int, int]  # the width and the height


class _Measure(NamedTuple):
    text: ImageText
    tokens: int
    patches: int
    grid: tuple[int, int] | None


class ImageProcessor:
    """It imports transformers at the first image."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self._measures: dict[Size, _Measure] = {}
        self._loading = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageProcessor, (self.tower,)

    def refer(self, path: str, digest: str, size: Size) -> tuple[Image, ImageText]:
        """It reads no file. A size that the processor refuses raises a ValueError."""
        if size not in self._measures:
            self._measures[size] = self._measure(size)
        text, tokens, patches, grid = self._measures[size]
        return Image(path, digest, size, tokens, patches, grid), text

    def inputs(self, image: Image) -> dict[str, Any]:
        """Tensors, by the names of the model's arguments. Several threads may ask at once."""
        with self._loading:
            process = self._pixels
        return dict(process([read_image(image)], return_tensors="pt"))

    @functools.cached_property
    def fingerprint(self) -> str:
        files = [path.read_text("utf-8") for path in sorted(Path(self.tower.folder).glob(PROCESSOR_FILES))]
        return hashlib.sha256(json.dumps([files, self.tower.processor_kwargs], sort_keys=True).encode()).hexdigest()

    def _measure(self, size: Size) -> _Measure:
        import PIL.Image

        processor = self._whole
        tiles = {"return_row_col_info": True} if "return_row_col_info" in _options(self._pixels) else {}
        inputs = self._pixels([PIL.Image.new("RGB", size)], return_tensors="np", **tiles)
        expanded = processor.replace_image_token(inputs, image_idx=0)
        tokens = processor.tokenizer.encode(expanded, add_special_tokens=False).count(self.tower.image_token)
        patches, grid = math.prod(inputs["pixel_values"].shape) // (3 * self.tower.patch_size**2), None
        if "image_grid_thw" in inputs:
            _, rows, columns = inputs["image_grid_thw"][0].tolist()
            patches, grid = rows * columns, (rows // self._pixels.merge_size, columns // self._pixels.merge_size)
        if tokens * self.tower.patches_per_token != patches:
            given = f"The processor of {self.tower.folder} makes {patches} patches and {tokens} tokens of an image"
            needed = f"the model needs {self.tower.patches_per_token} patches for each token"
            raise ConfigError(f"{given}, but {needed}. Correct `processor_kwargs`.")
        return _Measure(ImageText(processor.image_token, expanded), tokens, patches, grid)

    @functools.cached_property
    def _pixels(self) -> Any:
        from transformers import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(self.tower.folder, backend="pil", **self.tower.processor_kwargs)
        except (OSError, ValueError, TypeError, ImportError) as error:
            problem = f"The image processor of {self.tower.folder} cannot be loaded ({error})"
            raise ConfigError(f"{problem}. Check its preprocessor_config.json, and `processor_kwargs`.") from None

    @functools.cached_property
    def _whole(self) -> Any:
        """Without its half for video, which needs torchvision."""
        import transformers

        folder, changes = self.tower.folder, self.tower.processor_kwargs
        kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
        parts = {"image_processor": self._pixels, "tokenizer": transformers.AutoTokenizer.from_pretrained(folder)}
        own = inspect.signature(kind.__init__).parameters.keys() - {"self", "kwargs", *kind.get_attributes()}
        if unknown := changes.keys() - own - _options(self._pixels):
            problem = f"`processor_kwargs` has `{min(unknown)}`, which {kind.__name__} does not take"
            raise ConfigError(f"{problem}. It takes {', '.join(sorted(own | _options(self._pixels)))}.")
        stored = Path(folder, "processor_config.json")
        settings = (json.loads(stored.read_bytes()) if stored.exists() else {}) | changes
        for_images = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: list(parts))})
        return for_images(**parts, **{name: settings[name] for name in own & settings.keys()})


def _options(image_processor: Any) -> set[str]:
    return set(image_processor.valid_kwargs.__annotations__)


def read_image(image: Image) -> "PIL.Image.Image":
    """As the processor is given it: upright, in RGB and at its `size`."""
    import PIL.Image

    try:
        content = Path(image.path).read_bytes()
    except OSError as error:
        raise ConfigError(f"The image {image.path} can no longer be read: {error.strerror}. Restore it.") from None
    if hashlib.sha256(content).hexdigest() != image.digest:
        raise ConfigError(f"The image {image.path} has changed since the rows were read. Restore it.")
    picture = decode(content)
    return picture if picture.size == image.size else picture.resize(image.size, PIL.Image.Resampling.BICUBIC)


def decode(content: bytes) -> "PIL.Image.Image":
    """Upright and in RGB. What is transparent lies on white."""
    import PIL.Image
    import PIL.ImageOps

    picture: Any = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
    if picture.mode.startswith("I;16"):  # Pillow would clip it to 8 bits
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
