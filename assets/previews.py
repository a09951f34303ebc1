"""What the UI shows of an output: its figures, sample rows with their images, and training curves."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dagster as dg
import pyarrow as pa

from ton_pipeline.data.examples import image_path
from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.project import Project
from ton_pipeline.results.report.pictures import chart, thumbnail
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.stage import Preview
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training.tables import STEPS

SAMPLES = 6
MOST_ROWS = 200
"""Of the warehouse's table."""


def escape(value: object) -> str:
    """Markdown that shows the value as it is, on one line."""
    text = "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text[:400].replace("\r", "").replace("\n", "⏎"))


def rounded(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in metrics.items()}


def metadata(project: Project, node: Node, artifact: Artifact) -> dict[str, Any]:
    shown = rounded(artifact.metrics) | {"seconds": float(artifact.manifest["seconds"])}
    if preview := node.stage.preview:
        shown["samples"] = dg.MetadataValue.md(_samples(project, node, artifact, preview))
    if preview and preview.curves:
        shown["curves"] = dg.MetadataValue.md(_curves(STEPS.read(artifact), preview.curves))
    return shown | {"folder": dg.MetadataValue.path(artifact.folder)}


def warehouse_metadata(project: Project) -> dict[str, Any]:
    from ton_pipeline.results.warehouse.query import query  # DuckDB's threads must not be forked

    rows = query(project, Path(__file__).with_name("skip_stats.sql").read_text(encoding="utf-8")).records()
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)] if rows else []
    cells = [[escape(row[name]) for name in columns] for row in rows[:MOST_ROWS]]
    table = _table(columns, cells) if rows else "No experiment has current scores."
    if len(rows) > MOST_ROWS:
        table += f'\n\nThese are {MOST_ROWS} of {len(rows):,} rows. `ton sql "from skip_stats"` gives them all.'
    return {"skip_stats": dg.MetadataValue.md(table), "file": dg.MetadataValue.path(project.warehouse)}


def _table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def _samples(project: Project, node: Node, artifact: Artifact, preview: Preview) -> str:
    """Some rows of the output, each beside its example."""
    outputs, columns = Outputs(project), preview.columns
    examples = outputs.find(node.lineage()[0])
    holder = outputs.find(node.parents[preview.parent]) if preview.parent else artifact
    assert examples and holder
    records = _sample(preview.table.open(holder).read())
    wanted = {record["example_id"] for record in records}
    by_id = {row["example_id"]: row for row in EXAMPLES.read(examples) if row["example_id"] in wanted}
    rows = []
    for record in records:
        example = by_id[record["example_id"]]
        texts = [example["question"], example["answer"], *(record[column] for column in columns)]
        pictures = (f"![]({thumbnail(image_path(project, image), 112)})" for image in example["images"][:1])
        rows.append(["".join(pictures), *map(escape, texts)])
    return _table(["image", "question", "answer", *columns], rows)


def _sample(table: pa.Table) -> list[Record]:
    """Of an evaluation, most are the last checkpoint's own choices, from its shortest completion to its longest."""
    if not {"checkpoint", "mode", "completion_tokens"} <= set(table.column_names):
        return _spread(table, SAMPLES)
    import pyarrow.compute as pc

    is_own = (pc.field("checkpoint") == table["checkpoint"][-1]) & (pc.field("mode") == "auto")
    own = _spread(table.filter(is_own).sort_by("completion_tokens"), SAMPLES - 2)
    return [*own, *_spread(table.filter(~is_own), SAMPLES - len(own))]


def _spread(table: pa.Table, count: int) -> list[Record]:
    places = {index * (len(table) - 1) // (count - 1) for index in range(count)}
    return list(table.take(sorted(places)).to_pylist()) if len(table) else []


def _curves(steps: list[Record], names: Sequence[str]) -> str:
    return " ".join(f"![]({chart({name: [(s['step'], s[name]) for s in steps]}, 'step', name)})" for name in names)
