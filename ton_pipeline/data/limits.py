"""The largest inputs that are read. A record's size is checked before any other work on it."""

from typing import Any

from ton_pipeline.data.records.image_cells import is_base64
from ton_pipeline.data.rows import BadRecordError
from ton_pipeline.errors import TonError

MAX_RECORD = 50_000_000
"""Characters in one record, with any images in base64."""
MAX_CELL = 1_000_000
"""Characters in one cell that is not an image."""
MAX_COLUMNS = 1_000
MAX_COLUMN_NAME = 200
MAX_DEPTH = 32
"""Levels of lists and objects inside one cell."""

MAX_QUESTION = 20_000
MAX_HISTORY = 200_000
MAX_THOUGHT = 50_000
MAX_ANSWER = 2_000
MAX_IMAGES = 8


def record_too_long(where: str) -> TonError:
    return TonError(
        f"{where} has more than {MAX_RECORD:,} characters, which is the limit for a row. Shorten or delete it. "
        "Give a large image as a path."
    )


def check_columns(origin: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise TonError(f"{origin} has more than {MAX_COLUMNS:,} columns, which is the limit. Keep those that you need.")


def check_size(where: str, cells: dict[str, Any]) -> None:
    """Refuses the file for an overlong record, and rejects the row for an overlong cell."""
    check_columns(where, len(cells))
    if any(len(name) > MAX_COLUMN_NAME for name in cells):
        raise BadRecordError(f"a column's name is over the limit of {MAX_COLUMN_NAME} characters")
    texts = _texts(list(cells.values()))
    if sum(map(len, texts)) > MAX_RECORD:
        raise record_too_long(where)
    for text in texts:
        if len(text) > MAX_CELL and not is_base64(text):
            raise BadRecordError(f"a cell has {len(text):,} characters, over the limit of {MAX_CELL:,}")


def _texts(level: list[Any]) -> list[str]:
    """Every text in the cells, however deep."""
    texts: list[str] = []
    for _ in range(MAX_DEPTH):
        texts += [cell for cell in level if isinstance(cell, str)]
        nested = (cell.values() if isinstance(cell, dict) else cell for cell in level if isinstance(cell, dict | list))
        if not (level := [item for items in nested for item in items]):
            return texts
    raise BadRecordError(f"a cell is nested more than {MAX_DEPTH} levels deep")
