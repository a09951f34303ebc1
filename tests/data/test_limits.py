"""Inputs over the stated limits get our own message, before any other work on them."""

import json
import tracemalloc

import pytest

from tests.data.layouts import Q, assistant, read, user
from tests.helpers import ingest, write_csv
from ton_pipeline.data.files import delimited, tables
from ton_pipeline.data.limits import MAX_CELL, MAX_COLUMNS, MAX_HISTORY
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError

SOUND = {"question": Q, "answer": "12"}
LIMIT = 100_000


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("t.csv", "question,answer\n", "x"),
        ("t.csv", 'question,answer\n"', "x" * 99 + "\n"),
        ("t.jsonl", '{"a": "', "x"),
    ],
)
def test_an_overlong_row_is_refused_without_being_read_whole(tmp_path, monkeypatch, name, start, filling):
    for module in (tables, delimited):
        monkeypatch.setattr(module, "MAX_RECORD", LIMIT)
    (file := tmp_path / name).write_text(start + filling * (100 * LIMIT // len(filling)))
    tracemalloc.start()
    try:
        with pytest.raises(TonError, match=r"line [12] has more than .* the limit for a row"):
            list(tables.read_entries(file, Table(path=name), lambda cells: "question" in cells))
        assert tracemalloc.get_traced_memory()[1] < 20 * LIMIT
    finally:
        tracemalloc.stop()


def test_an_overlong_cell_or_conversation_costs_only_its_row(project):
    nested = json.loads("[" * 40 + "]" * 40)
    history = {"messages": [user("x " * MAX_HISTORY), assistant("1"), user(Q)], "answer": "12"}
    records = [SOUND, SOUND | {"meta": {"blob": "x" * (MAX_CELL + 1)}}, SOUND | {"meta": nested}, history]
    examples, reasons = read(project, records, max_rejected=1)
    assert len(examples) == 1
    assert reasons == [
        "a cell has 1,000,001 characters, over the limit of 1,000,000",
        "a cell is nested more than 32 levels deep",
        "the history has 400,001 characters, over the limit of 200,000",
    ]


def test_too_many_columns_are_refused(project):
    names = [f"c{n}" for n in range(MAX_COLUMNS)]
    write_csv(project.root / "t.csv", [[*SOUND, *names], [*SOUND.values(), *names]])
    with pytest.raises(TonError, match="more than 1,000 columns"):
        ingest(project, path="t.csv")
    with pytest.raises(TonError, match="more than 1,000 columns"):
        read(project, [SOUND | {name: 1} for name in names])
