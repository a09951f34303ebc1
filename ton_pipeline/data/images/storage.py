"""Each image is normalised once and stored once, so that every stage sees the same pixels."""

import hashlib
import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from ton_pipeline.data.examples import image_path, is_whole_png
from ton_pipeline.data.images.copies import thumbnail
from ton_pipeline.data.rows import ImageSource
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import replacing

MAX_PIXELS = 80_000_000
MAX_ASPECT = 100
"""Qwen's processor raises above 200 to 1. Half of that leaves room for rounding when an image is scaled."""
DARK = 24
"""An image with no brighter pixel, of 255, is nearly black."""

register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS refuses those


class BadImageError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class StoredImage:
    original: str
    """The hash of the pixels before scaling. Splits go by it, so `max_pixels` moves no row."""
    stored: str
    size: tuple[int, int]
    """The width and height before scaling."""
    thumbnail: bytes
    dark: bool


def store_image(project: Project, source: ImageSource, max_pixels: int) -> StoredImage:
    image = _read(source)
    original = stored = _pixel_hash(image)
    whole = image.size
    if (scale := math.sqrt(max_pixels / (image.width * image.height))) < 1:
        size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        image = image.resize(size, Image.Resampling.LANCZOS)
        stored = _pixel_hash(image)
    if not is_whole_png(path := image_path(project, stored)):
        image.info = {}  # no EXIF or colour profile for a later reader to apply
        with replacing(path) as draft:
            image.save(draft, "PNG", compress_level=1)
    brightest = max(band.getextrema()[1] for band in image.split())
    return StoredImage(original, stored, whole, thumbnail(image), brightest < DARK)  # type: ignore[operator]


def normalise(image: Image.Image) -> Image.Image:
    """The image upright, in 8-bit RGB, with white behind any transparency."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales to 8 bits. A 16-bit file often holds 10, 12 or 14, so its brightest pixel decides the scale."""
    floats = image.convert("F")
    lowest, highest = map(float, floats.getextrema())  # type: ignore[arg-type]
    black = min(lowest, 0)
    depths = (8, 10, 12, 13, 14, 16) if image.mode.startswith("I;16") else (1, 8, 10, 12, 13, 14, 16)
    full = next((2**bits - 1 for bits in depths if highest - black < 2**bits - 0.5), highest - black)
    return floats.point(lambda value: (value - black) * (255 / full) + 0.5).convert("L")


def _read(source: ImageSource) -> Image.Image:
    name = f"image {source.name}" if isinstance(source, Path) else "the image"
    try:
        if isinstance(source, Image.Image):
            return normalise(_checked(source, name))
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return normalise(_checked(image, name))
    except FileNotFoundError as error:
        raise BadImageError(f"there is no image file {source!s}") from error
    except UnidentifiedImageError as error:
        raise BadImageError(f"{name} is empty, or not in an image format") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadImageError(f"{name} cannot be read: {error}") from error


def _checked(image: Image.Image, name: str) -> Image.Image:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise BadImageError(f"{name} is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels")
    if not min(width, height) or max(width, height) > MAX_ASPECT * min(width, height):
        raise BadImageError(f"{name} is {width}x{height}, narrower than {MAX_ASPECT} to 1")
    return image


def _pixel_hash(image: Image.Image) -> str:
    pixels = hashlib.sha256(repr(image.size).encode())
    pixels.update(image.tobytes())
    return pixels.hexdigest()[:32]
