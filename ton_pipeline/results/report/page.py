"""Writes the report."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ton_pipeline.data.examples import image_path
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.report.advice import advice
from ton_pipeline.results.report.coverage import counted
from ton_pipeline.results.report.dial import dial_points
from ton_pipeline.results.report.findings import Findings, findings, query_file
from ton_pipeline.results.report.freshness import mark_reports, record_report
from ton_pipeline.results.report.mistakes import PICTURED, mistakes
from ton_pipeline.results.report.pictures import Points, chart, thumbnail
from ton_pipeline.results.report.private_paths import name_only
from ton_pipeline.results.report.stopping import alternatives, cut_thoughts
from ton_pipeline.results.warehouse.query import rows_of
from ton_pipeline.runtime.inventory import GONE
from ton_pipeline.runtime.store.files import replacing
from ton_pipeline.runtime.store.tables import Record

MOST_VALUES = 12
"""A column with more values is left out of the page. `slice_stats` has it."""
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ton_pipeline.results.report", "."),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "share": lambda value: "" if value is None else f"{value:z.1%}",
    "points": lambda value: f"{100 * value:+z.1f}",
    "decimal": lambda value: "" if value is None else f"{value:z.1f}",
    "thousands": lambda value: f"{value:,}",
    "significant": lambda value: f"{value:.3g}",
    "counted": counted,
    "column": lambda rows, label: [row[label] for row in rows],
    "command": lambda words: shlex.join(["ton", *words]),
    "code": lambda text: Markup(re.sub("`(.+?)`", r"<code>\1</code>", str(escape(text)))),
    "precise": lambda value: "" if value is None else f"{value:.3f}",
    "name_only": name_only,
}


def write_report(project: Project, experiment: str) -> Path:
    inventory = publish(project)
    if experiment not in inventory.plan.reports:
        raise TonError(f"The report cannot be written: {inventory.unplannable.get(experiment, GONE)}")
    found = findings(inventory, experiment)
    scope = {"experiment": experiment, "arm": found.arm, "split": found.split, "checkpoint": found.judged["checkpoint"]}

    one_seed = scope | {"seed": found.seed}
    cases, slices = query_file(project, "cases", **one_seed), _slices(rows_of(project, "slice_stats", scope))
    for case in cases:
        case["pictures"] = [thumbnail(image_path(project, image), 320) for image in case["images"]]
    checkpoints = query_file(project, "checkpoints", experiment=experiment, arm=found.arm, split=found.split)
    wrong, filters = mistakes(project, one_seed, found.judged["mode"], list(slices))
    is_graded = not found.malformed and found.judged["golds"] == found.judged["n"]
    stops = not found.malformed and found.provenance.stops_early
    page = TEMPLATES.get_template("report.html").render(
        found=found,
        advice=advice(found),
        provenance=found.provenance,
        settings=inventory.plan.reports[experiment],
        checkpoints=_with_gains(checkpoints),
        curves=_curves(query_file(project, "curves", experiment=experiment)),
        alternatives=alternatives(project, found) if stops else None,
        cuts=cut_thoughts(project, one_seed) if stops else [],
        routing=next(iter(rows_of(project, "routing_stats", scope)), None) if is_graded else None,
        slices=slices,
        cases=cases,
        dial=_dial(project, scope, found) if is_graded and found.is_held_out else None,
        mistakes=wrong,
        filters=filters,
        pictured=PICTURED,
    )
    with replacing(project.report(experiment)) as draft:
        draft.write_text(page, encoding="utf-8")
    record_report(inventory, experiment)
    mark_reports(inventory)
    return project.report(experiment)


def _with_gains(rows: list[Record]) -> list[Record]:
    """Each checkpoint's own choice gets its gain over the best mode of the checkpoint before."""
    best: dict[str, float] = {}
    for row in rows:
        if row["accuracy"] is None:
            row["gain"] = None
            continue
        before = [accuracy for name, accuracy in best.items() if name != row["checkpoint"]]
        row["gain"] = row["accuracy"] - before[-1] if before and row["mode"] == "auto" else None
        best[row["checkpoint"]] = max(row["accuracy"], best.get(row["checkpoint"], 0))
    return rows


def _lines(rows: Iterable[Record], by: str, x: str, y: str, label: str = "{}") -> dict[str, Points]:
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        lines.setdefault(label.format(row[by]), []).append((row[x], row[y]))
    return dict(lines)


def _curves(steps: list[Record]) -> dict[str, str]:
    names = {"reward": "reward", "skip_rate": "skip rate", "mean_tokens": "output tokens"}
    return {y: chart(_lines(steps, "arm", "step", key), "GRPO step", y) for key, y in names.items() if steps}


def _dial(project: Project, scope: dict[str, Any], found: Findings) -> dict[str, Any] | None:
    """The curves are of every seed, and the points of the one that an export takes."""
    rows, one_seed = rows_of(project, "dial", scope), scope | {"seed": found.seed}
    if not rows:
        return None
    default = next(iter(rows_of(project, "thresholds", one_seed)), None)
    is_met = default is not None and default["met"]
    marks = {"own choice": found.judged, "baseline": found.baseline, "default threshold": default if is_met else None}
    points = {name: [(at["mean_tokens"], at["accuracy"])] for name, at in marks.items() if at}
    (arm,) = rows_of(project, "arms", {"experiment": found.experiment, "arm": found.arm})
    return {
        "picture": chart(
            _lines(rows, "seed", "mean_tokens", "accuracy", "seed {}"), "output tokens", "accuracy", points
        ),
        "points": dial_points(
            rows_of(project, "mode_outcomes", one_seed),
            [row for row in rows if row["seed"] == found.seed],
            default["threshold"] if default and is_met else None,
        ),
        "default": default,
        "max_loss": arm["max_loss"],
        "validated": bool(rows_of(project, "skip_stats", one_seed | {"split": "validation"})),
    }


def _slices(rows: list[Record]) -> dict[str, dict[str, dict[str, Record]]]:
    """By column, value and mode."""
    slices: dict[str, dict[str, dict[str, Record]]] = {}
    for row in rows:
        slices.setdefault(row["column_name"], {}).setdefault(row["value"], {})[row["mode"]] = row
    modes = {row["mode"] for row in rows}
    return {name: values for name, values in slices.items() if 1 < len(values) <= MOST_VALUES and "auto" in modes}
