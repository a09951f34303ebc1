"""The report's list of mistakes, and the filters that narrow it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ton_pipeline.data.examples import image_path
from ton_pipeline.project import Project
from ton_pipeline.results.report.findings import query_file
from ton_pipeline.results.report.pictures import thumbnail
from ton_pipeline.runtime.store.tables import Record

MOST, PICTURED = 5000, 600
"""How many mistakes a page lists, and how many of those have their images. It then has up to about 15 MB."""


@dataclass(frozen=True)
class Filter:
    label: str
    counts: dict[str, int]
    """The mistakes with each value."""


def mistakes(
    project: Project, scope: dict[str, Any], mode: str, columns: list[str]
) -> tuple[list[Record], list[Filter]]:
    """Each mistake gets `classes`, which hold the numbers of its filters' values. So no user's text enters the CSS."""
    rows = query_file(project, "mistakes", **scope, mode=mode, most=MOST)
    facets = {"Its reply": [row["reply"] for row in rows], "A forced mode": [_other_mode(row) for row in rows]}
    facets |= {name: ["(empty)" if (v := row["example"][name]) is None else str(v) for row in rows] for name in columns}
    filters = [Filter(label, dict(sorted(Counter(values).items()))) for label, values in facets.items()]
    filters = [each for each in filters if len(each.counts) > 1]
    for index, row in enumerate(rows):
        chosen = (list(each.counts).index(facets[each.label][index]) for each in filters)
        row["classes"] = " ".join(f"f{number}-{value}" for number, value in enumerate(chosen))
        images = row["example"]["images"] if index < PICTURED else []
        row["pictures"] = [thumbnail(image_path(project, image), 320) for image in images]
    return rows, filters


def _other_mode(row: Record) -> str:
    if row["correct"] is None:
        return "There is no gold"
    right = [word for word, hit in (("Thinking", row["think_correct"]), ("Skipping", row["skip_correct"])) if hit]
    return f"{right[0]} was right" if right else "None was right"
