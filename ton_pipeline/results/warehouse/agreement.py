"""Fills `predictions.agrees`: whether an answer equals the baseline's. No stage can, as each sees one arm."""

import pyarrow as pa
from duckdb import DuckDBPyConnection

from ton_pipeline.answers.agreement import same_answer
from ton_pipeline.results.warehouse.loading import run_scripts, script


def add_agreement(db: DuckDBPyConnection) -> None:
    undecided = db.execute(script("undecided_answers")).fetchall()
    same = [pair for pair in undecided if same_answer(*pair)]
    names = ("predicted_answer", "baseline_answer", "question")
    columns = {name: pa.array([pair[place] for pair in same], pa.string()) for place, name in enumerate(names)}
    db.register("same_answers", pa.table(columns))
    run_scripts(db, "agreement")
    db.unregister("same_answers")
