"""The Parquet tables that stages write. Their columns are the store's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Record = dict[str, Any]
_TEXT, _INT, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_COMPLETION_KEY = {"checkpoint": _TEXT, "split": _TEXT, "mode": _TEXT, "example_id": _TEXT}

COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "examples": {
        "example_id": _TEXT,
        "split": _TEXT,
        "question": _TEXT,
        "answer": _TEXT,
        "kind": _TEXT,
        "thought": _TEXT,
        "image_hash": _TEXT,
        "images": pa.list_(_TEXT),
    },
    "origins": {"example_id": _TEXT, "source_row": _TEXT, "source_image": _TEXT},
    "copies": {"image_hash": _TEXT, "train_image_hash": _TEXT},
    "rejects": {"source_row": _TEXT, "reason": _TEXT},
    "thoughts": {"example_id": _TEXT, "thought": _TEXT, "origin": _TEXT},
    "pass_rates": {"example_id": _TEXT, "pass_rate": _REAL},
    "corpus": {"example_id": _TEXT, "thought": _TEXT, "dropped": _FLAG},
    "steps": {
        "step": _INT,
        "loss": _REAL,
        "reward": _REAL,
        "kl": _REAL,
        "skip_rate": _REAL,
        "mean_tokens": _REAL,
        "accuracy": _REAL,
        "format_rate": _REAL,
        "truncated_rate": _REAL,
        "flat_group_rate": _REAL,
    },
    "timings": {"step": _INT, "seconds": _REAL},
    "rollouts": {
        "step": _INT,
        "example_id": _TEXT,
        "mode": _TEXT,
        "completion": _TEXT,
        "reward": _REAL,
        "skipped": _FLAG,
        "correct": _FLAG,
        "format_ok": _FLAG,
        "truncated": _FLAG,
        "completion_tokens": _INT,
    },
    "gains": {
        "example_id": _TEXT,
        "think_completion": _TEXT,
        "think_reward": _REAL,
        "think_correct": _FLAG,
        "think_tokens": _INT,
        "skip_completion": _TEXT,
        "skip_reward": _REAL,
        "skip_correct": _FLAG,
        "skip_tokens": _INT,
    },
    "completions": {
        **_COMPLETION_KEY,
        "completion": _TEXT,
        "truncated": _FLAG,
        "prompt_tokens": _INT,
        "completion_tokens": _INT,
        "thought_tokens": _INT,
        "p_skip": _REAL,
        "frame": pa.list_(_REAL),
    },
    "latencies": {**_COMPLETION_KEY, "seconds": _REAL},
    "scores": {
        **_COMPLETION_KEY,
        "completion": _TEXT,
        "format_ok": _FLAG,
        "correct": _FLAG,
        "correct_paper": _FLAG,
        "correct_type": _FLAG,
        "skipped": _FLAG,
        "truncated": _FLAG,
        "prompt_tokens": _INT,
        "completion_tokens": _INT,
        "thought_tokens": _INT,
        "p_skip": _REAL,
        "predicted_answer": _TEXT,
    },
}
INCIDENTAL = ("timings.parquet", "latencies.parquet", "origins.parquet", "copies.parquet")
"""Files that stay out of an output's content hash, because no later stage depends on them."""


def as_table(name: str, records: Sequence[Record]) -> pa.Table:
    return pa.Table.from_pylist(list(records), schema=pa.schema(COLUMNS[name]))


def write_table(folder: Path, name: str, records: Sequence[Record] | pa.Table) -> None:
    table = records if isinstance(records, pa.Table) else as_table(name, records)
    pq.write_table(table, folder / f"{name}.parquet")


def read_table(folder: Path, name: str) -> list[Record]:
    records: list[Record] = pq.ParquetFile(folder / f"{name}.parquet").read().to_pylist()
    return records
