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
from ton_pipeline.data.images.depth import Depth, PixelRange, depth_of, eight_bit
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
    """The hash of the pixels before scaling. Splits go by it, so neither `max_pixels` nor other images move a row."""
    stored: str
    size: tuple[int, int]
    """The width and height before scaling."""
    thumbnail: bytes
    dark: bool
    depth: Depth | None


def store_image(
    project: Project, source: ImageSource, max_pixels: int, pixel_range: PixelRange | None = None
) -> StoredImage:
    """Without `pixel_range`, an image of more than 8 bits is scaled by the bits that it uses itself."""
    image, alone, depth = _read(source, pixel_range)
    original = _pixel_hash(alone)
    stored = original if image is alone else _pixel_hash(image)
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
    return StoredImage(original, stored, whole, thumbnail(image), brightest < DARK, depth)  # type: ignore[operator]


def normalise(image: Image.Image, pixel_range: PixelRange | None = None) -> Image.Image:
    """The image upright, in 8-bit RGB, with white behind any transparency."""
    image = ImageOps.exif_transpose(image)
    if depth := depth_of(image):
        image = eight_bit(image, pixel_range or depth.own_range)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _read(source: ImageSource, pixel_range: PixelRange | None) -> tuple[Image.Image, Image.Image, Depth | None]:
    """The image normalised on that range, the same on its own range, and its depth."""
    name = f"image {source.name}" if isinstance(source, Path) else "the image"

    def both(image: Image.Image) -> tuple[Image.Image, Image.Image, Depth | None]:
        alone, depth = normalise(_checked(image, name)), depth_of(image)
        return normalise(image, pixel_range) if depth and pixel_range else alone, alone, depth

    try:
        if isinstance(source, Image.Image):
            return both(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return both(image)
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
