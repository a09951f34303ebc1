"""The JSON files of published data sets, with errors that name the file."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ton_pipeline.errors import TonError


@contextmanager
def published(file: Path, *, lines: bool = False, without: str | None = None) -> Iterator[Any]:
    """Yields the file's content. A key that the block misses in it is the file's fault."""
    try:
        data = file.read_bytes()
        hook = (lambda fields: {key: value for key, value in fields.items() if key != without}) if without else None
        loads = functools.partial(json.loads, object_hook=hook)
        yield [loads(line) for line in data.splitlines() if line.strip()] if lines else loads(data)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise TonError(f"{file} is not valid JSON ({error}). Its download may be incomplete.") from error
    except (KeyError, IndexError, TypeError) as error:
        raise TonError(f"{file} is not in the published layout ({type(error).__name__}: {error}).") from error
