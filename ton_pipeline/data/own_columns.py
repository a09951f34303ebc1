"""A source's own columns, made fit for a SQL table."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.data.settings import column_name

_TAKEN = {*EXAMPLES.columns, "experiment", "source_row", "source_image"}
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?")


def with_own_columns(table: pa.Table, rows: Sequence[dict[str, Any]]) -> pa.Table:
    for written in sorted({name for row in rows for name in row}):
        name = column_name(written) or "column"
        while name in _TAKEN or name in table.column_names:
            name = f"source_{name}"
        table = table.append_column(name, _array([row.get(written) for row in rows]))
    return table


def _array(values: list[Any]) -> pa.Array:
    """Numbers where that changes no value's spelling, and otherwise text."""
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, bool) for value in given):
        return pa.array(values, pa.bool_())
    if given and all(isinstance(value, float) or _PLAIN_NUMBER.fullmatch(str(value)) for value in given):
        whole = not any(isinstance(value, float) or "." in str(value) for value in given)
        return pa.array([None if value is None else int(value) if whole else float(value) for value in values])
    return pa.array([None if value is None else _text(value) for value in values], pa.string())


def _text(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
    return text.encode(errors="replace").decode()
