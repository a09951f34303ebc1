"""Atomic writes, reads that tolerate damaged files, and file locks."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yields a path to write, and renames it to `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        if durable:
            flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flush(file: Path) -> None:
    """Without this, a machine that loses power may keep a file's new name and not its bytes."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())


def write_json(path: Path, value: object) -> None:
    with replacing(path, durable=True) as draft:
        draft.write_text(json.dumps(value), encoding="utf-8")


def write_memo(path: Path, value: object) -> None:
    """Writes a cache file if it can, so that a project on a full or read-only disk can still be read."""
    with suppress(OSError):
        write_json(path, value)


def read_json(path: Path, default: Any = None) -> Any:
    """A file that is cut short counts as missing, so that what it stood for is made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return default


def has_files(folder: Path, sizes: dict[str, int]) -> bool:
    """Whether each named file is in the folder, and has its size."""
    return all((folder / name).is_file() and (folder / name).stat().st_size == size for name, size in sizes.items())


def is_locked(lock: Path) -> bool:
    try:
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True
