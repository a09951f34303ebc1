"""The rows of the table `verdicts`: each split's arms and modes, compared in pairs."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection

from ton_pipeline.results.warehouse.loading import script
from ton_pipeline.results.warehouse.verdicts import judged_mode, verdicts
from ton_pipeline.runtime.experiment.settings import Report
from ton_pipeline.runtime.store.tables import Record

ALL_PAIRS = 40
"""Up to this many arms and modes, each pair has a verdict. Beyond, the pairs would outgrow the predictions."""
ENOUGH_GOLDS = 200
"""With fewer golds than this, and for under half of the examples, a verdict stands on agreement."""
_LEFT_OUT = """
SELECT experiment, split, count(*)
FROM (SELECT experiment, split, example_id FROM examples) SEMI JOIN seen_in_training USING (experiment, example_id)
GROUP BY ALL
"""


class Marks(NamedTuple):
    """An arm and mode's hits in each group of examples, under one measure."""

    arm: str
    mode: str
    hits: list[float]
    asked: list[int]


def comparisons(db: DuckDBPyConnection, reports: dict[str, Report]) -> Iterator[Record]:
    left_out = {(experiment, split): count for experiment, split, count in db.execute(_LEFT_OUT).fetchall()}
    splits = defaultdict[tuple[str, str], dict[str, list[Marks]]](lambda: {"accuracy": [], "agreement": []})
    for experiment, split, measure, *marks in db.execute(script("by_group")).fetchall():
        splits[experiment, split][measure].append(Marks(*marks))
    for (experiment, split), measures in splits.items():
        for row in _of_split(measures["accuracy"], measures["agreement"], reports[experiment]):
            yield {"experiment": experiment, "split": split, **row, "left_out": left_out.get((experiment, split), 0)}


def _of_split(accuracy: list[Marks], agreement: list[Marks], report: Report) -> list[Record]:
    """Golds that are too few to pass an arm may still be enough to fail it, and that verdict then stands."""
    golds, compared = (sum(marks[0].asked) if marks else 0 for marks in (accuracy, agreement))
    on_golds = [row | {"measure": "accuracy", "agreement": None} for row in _pairs(accuracy, report)]
    if golds >= min(ENOUGH_GOLDS, compared / 2):
        return on_golds
    on_agreement = [
        row | {"accuracy": None, "baseline_accuracy": None, "measure": "agreement", "agreement": row["accuracy"]}
        for row in _pairs(agreement, report)
    ]
    if not on_golds:
        return on_agreement
    return [gold if gold["verdict"] == "fail" else row for gold, row in zip(on_golds, on_agreement, strict=True)]


def _pairs(marks: list[Marks], report: Report) -> Iterator[Record]:
    if not marks:
        return
    pairs = [
        (own, other)
        for own, other in permutations(range(len(marks)), 2)
        if len(marks) <= ALL_PAIRS or marks[other].arm in (marks[own].arm, report.arm, report.baseline)
    ]
    mode = judged_mode([each.mode for each in marks if each.arm == report.arm])
    headline = (report.arm, mode, report.baseline, "auto")
    found = verdicts(np.array([each.hits for each in marks]), np.array(marks[0].asked), report.margin, pairs)
    for (first, second), verdict in zip(pairs, found, strict=True):
        own, other = marks[first], marks[second]
        names = {"arm": own.arm, "mode": own.mode, "baseline_arm": other.arm, "baseline_mode": other.mode}
        yield {**names, **verdict, "is_headline": tuple(names.values()) == headline and own.arm != other.arm}
