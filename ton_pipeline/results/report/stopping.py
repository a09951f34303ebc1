"""What the report shows of a model that stops its thoughts early: the alternatives, and where thoughts were cut."""

from typing import Any

from ton_pipeline.project import Project
from ton_pipeline.results.report.findings import Findings, query_file
from ton_pipeline.results.report.pictures import Points, chart
from ton_pipeline.runtime.store.tables import Record

METHODS = {
    "stop": "this model, at other thresholds",
    "cap": "a fixed cap on the thought",
    "no-think": "no thought on a random share",
    "brief": "told to be brief",
    "best": "the best that any stop could do",
    "original": "the original",
}
"""The methods of the table `tradeoffs`, as the report names them."""


def alternatives(project: Project, found: Findings) -> dict[str, Any] | None:
    """The plot of the verdict's measure against tokens, and each other method's point at the nearest tokens."""
    rows = query_file(
        project, "tradeoffs", experiment=found.experiment, arm=found.arm, split=found.split, seed=found.seed
    )
    rows = [row | {"name": METHODS[row["method"]]} for row in rows if row[found.measure] is not None]
    if not rows:
        return None

    def points(of: list[Record]) -> Points:
        return [(row["mean_tokens"], row[found.measure]) for row in of]

    def distance(row: Record) -> tuple[bool, float]:
        return row["estimated"], abs(row["mean_tokens"] - found.judged["mean_tokens"])

    lines, marks, nearest = {}, {"this model": points([found.judged])}, []
    for method, name in METHODS.items():
        if not (own := [row for row in rows if row["method"] == method]):
            continue
        estimated = [row for row in own if row["estimated"]]
        if len(own) == 1:
            marks[name] = points(own)
        else:
            lines[name] = points(estimated or own)
        if method == "cap" and len(estimated) < len(own):
            marks["a fixed cap, generated"] = points([min(own, key=distance)])
        if method != "stop":
            nearest.append(min(own, key=distance))
    return {"picture": chart(lines, "output tokens", found.measure, marks, wide=True), "rows": nearest}


def cut_thoughts(project: Project, scope: dict[str, Any]) -> list[Record]:
    """Some stopped replies. Each gets what it `kept` of its thought, its `reply`, and the thought's `rest`."""
    rows = query_file(project, "cuts", **scope)
    for row in rows:
        kept, _, row["reply"] = row["completion"].partition("</think>")
        whole, row["kept"] = row["whole_completion"].partition("</think>")[0], kept.rstrip()
        row["rest"] = whole.removeprefix(row["kept"]).strip() if whole.startswith(row["kept"]) else None
    return rows
