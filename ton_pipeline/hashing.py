"""Hashes that stay the same across processes, machines and releases."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """A 128-bit hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def draw(*parts: object) -> float:
    """A number in [0, 1) that depends on `parts` alone, so neither row order nor new rows move it."""
    return int(digest(*parts)[:13], 16) / 16**13


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def seed_of(*parts: object) -> int:
    return int(digest(*parts)[:7], 16)
