"""What an image cell holds: paths, bytes or base64, alone or in a list."""

import base64
import binascii
import re
from pathlib import Path
from typing import Any

from ton_pipeline.data.files.cells import cell_text
from ton_pipeline.data.rows import BadRecordError, ImageSource

SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
# A data address, or the first bytes of JPEG, PNG, GIF, WebP, BMP, TIFF or HEIC.
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=(?:/9j/|iVBOR|R0lGO|UklGR|Qk[0-3]|SUkq|TU0A|AAAA)[\w+/=\s]{40})")


def is_image(text: str) -> bool:
    return text.rstrip()[-8:].lower().endswith(SUFFIXES) or is_base64(text)


def is_base64(text: str) -> bool:
    return bool(_BASE64.match(text))


def holds_image(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(holds_image, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, bytes) or (isinstance(cell, str) and is_image(cell.rstrip("]'\"")))


def read_images(cell: Any, root: Path) -> list[ImageSource]:
    if isinstance(cell, list):
        return [image for item in cell for image in read_images(item, root)]
    if isinstance(cell, dict):
        return read_images(next(filter(None, map(cell.get, ("bytes", "path", "url", "data"))), None), root)
    if isinstance(cell, bytes):
        return [cell]
    written = cell_text(cell).strip()
    if re.match(r"""\[\s*["']""", written) and written.endswith("]"):  # a list, as a CSV file holds one
        return read_images([name for _, name in re.findall(r"""(["'])(.+?)\1""", written)], root)
    if (start := _BASE64.match(written)) and "." not in written[-6:]:
        try:
            return [base64.urlsafe_b64decode(written[start.end() :] + "==")]
        except (binascii.Error, ValueError) as error:
            raise BadRecordError("the image's base64 text is damaged or cut short") from error
    if re.match(r"(https?|s3|gs)://", written):
        raise BadRecordError(f"the image is an address, {written[:80]}. Download it, and give its path")
    if "\0" in written:
        raise BadRecordError("the image's path holds a NUL character")
    if len(written) > 4096:
        raise BadRecordError("the image cell is too long for a path, and is not an image in base64")
    return [root / written.strip('"').removeprefix("file://").replace("\\", "/")] if written else []
