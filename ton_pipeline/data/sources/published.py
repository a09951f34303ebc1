"""What the sources of published data sets share: JSON files read with clear errors, and R1-V's test lists."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.errors import TonError

LISTS = "https://raw.githubusercontent.com/Deep-Agent/R1-V/bbbbe3d/src/eval/prompts"


@contextmanager
def published(file: Path, *, lines: bool = False, without: str | None = None) -> Iterator[Any]:
    """Yields a JSON file's content. A failed look-up inside the block is reported as a fault of that file."""
    try:
        data = file.read_bytes()
        hook = (lambda fields: {key: value for key, value in fields.items() if key != without}) if without else None
        loads = functools.partial(json.loads, object_hook=hook)
        yield [loads(line) for line in data.splitlines() if line.strip()] if lines else loads(data)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise TonError(f"{file} is not valid JSON ({error}). Its download may be incomplete.") from error
    except (KeyError, IndexError, TypeError) as error:
        raise TonError(f"{file} is not in the published layout ({type(error).__name__}: {error}).") from error


def listed_rows(context: Context, root: Path, name: str, images: tuple[Path, str]) -> Iterator[Row]:
    """The rows of a test list of R1-V (Chen et al., 2025), which the paper evaluates on."""
    context.require((root / name, f"{LISTS}/{name}"), images)
    with published(root / name, lines=True) as entries:
        for number, entry in enumerate(entries, 1):
            image, answer = root / entry["image_path"], str(entry["ground_truth"])
            yield Row([image], entry["question"], answer, split="test", where=f"{name} line {number}")
