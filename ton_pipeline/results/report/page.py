"""Writes the report."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from ton_pipeline.data.examples import image_path
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.report.advice import advice
from ton_pipeline.results.report.findings import Findings, findings, query_file
from ton_pipeline.results.report.freshness import mark_reports, record_report
from ton_pipeline.results.report.mistakes import PICTURED, mistakes
from ton_pipeline.results.report.pictures import Points, chart, thumbnail
from ton_pipeline.results.report.private_paths import name_only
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
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "share": lambda value: "" if value is None else f"{value:.1%}",
    "points": lambda value: f"{100 * value:+.1f}",
    "decimal": lambda value: "" if value is None else f"{value:.1f}",
    "thousands": lambda value: f"{value:,}",
    "significant": lambda value: f"{value:.3g}",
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

    def view(name: str) -> list[Record]:
        return rows_of(project, name, scope)

    steps, cases = query_file(project, "curves", experiment=experiment), query_file(project, "cases", **scope)
    for case in cases:
        case["pictures"] = [thumbnail(image_path(project, image), 320) for image in case["images"]]
    thresholds, slices = view("thresholds"), _slices(view("slice_stats"))
    thinking = {row["seed"]: row for row in view("skip_stats") if row["mode"] == "think"}
    for row in thresholds:
        row["loss"] = (found.baseline or thinking[row["seed"]])["accuracy"] - row["accuracy"]
    checkpoints = query_file(project, "checkpoints", experiment=experiment, arm=found.arm, split=found.split)
    wrong, filters = mistakes(project, scope, found.judged["mode"], list(slices))
    curves = {"reward": "reward", "skip_rate": "skip rate", "mean_tokens": "output tokens"}
    page = TEMPLATES.get_template("report.html").render(
        found=found,
        advice=advice(found),
        provenance=found.provenance,
        settings=inventory.plan.reports[experiment],
        shared_images=len(rows_of(project, "split_overlap", {"experiment": experiment, "split": found.split})),
        checkpoints=_with_gains(checkpoints),
        routing=None if found.malformed else next(iter(view("routing_stats")), None),
        slices=slices,
        curves={y: chart(_lines(steps, "arm", "step", key), "GRPO step", y) for key, y in curves.items() if steps},
        dial=None if found.malformed else _dial(view("dial"), thresholds, found),
        thresholds=thresholds,
        baseline_validated=bool(rows_of(project, "baseline_stats", {"experiment": experiment, "split": "validation"})),
        cases=cases,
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
        before = [accuracy for name, accuracy in best.items() if name != row["checkpoint"]]
        row["gain"] = row["accuracy"] - before[-1] if before and row["mode"] == "auto" else None
        best[row["checkpoint"]] = max(row["accuracy"], best.get(row["checkpoint"], 0))
    return rows


def _lines(rows: Iterable[Record], by: str, x: str, y: str, label: str = "{}") -> dict[str, Points]:
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        lines.setdefault(label.format(row[by]), []).append((row[x], row[y]))
    return dict(lines)


def _dial(rows: list[Record], thresholds: list[Record], found: Findings) -> str | None:
    if not rows:
        return None
    marks = {
        "own choice": [found.judged],
        "threshold": thresholds,
        "baseline": [found.baseline] if found.baseline else [],
    }
    points = {name: [(row["mean_tokens"], row["accuracy"]) for row in at] for name, at in marks.items() if at}
    return chart(_lines(rows, "seed", "mean_tokens", "accuracy", "seed {}"), "output tokens", "accuracy", points)


def _slices(rows: list[Record]) -> dict[str, dict[str, dict[str, Record]]]:
    """By column, value and mode."""
    slices: dict[str, dict[str, dict[str, Record]]] = {}
    for row in rows:
        slices.setdefault(row["column_name"], {}).setdefault(row["value"], {})[row["mode"]] = row
    modes = {row["mode"] for row in rows}
    return {name: values for name, values in slices.items() if 1 < len(values) <= MOST_VALUES and "auto" in modes}
