"""What the UI shows of an output: its figures, sample rows with their images, and training curves."""

import re
from collections.abc import Sequence
from typing import Any

import dagster as dg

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

    columns = 'experiment, arm, seed, "checkpoint", split, mode, n, accuracy, skip_rate, mean_tokens'
    stats = query(project, f"SELECT {columns} FROM skip_stats LIMIT 200")
    table = _table(stats.columns, [list(map(escape, row)) for row in stats.rows])
    return {"skip_stats": dg.MetadataValue.md(table), "file": dg.MetadataValue.path(project.warehouse)}


def _table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def _samples(project: Project, node: Node, artifact: Artifact, preview: Preview) -> str:
    """Rows spread over the whole output, each beside its example."""
    outputs, columns = Outputs(project), preview.columns
    examples = outputs.find(node.lineage()[0])
    holder = outputs.find(node.parents[preview.parent]) if preview.parent else artifact
    assert examples and holder
    table = preview.table.open(holder).read()
    records = table.take(sorted({i * (len(table) - 1) // (SAMPLES - 1) for i in range(SAMPLES)})).to_pylist()
    wanted = {record["example_id"] for record in records}
    by_id = {row["example_id"]: row for row in EXAMPLES.read(examples) if row["example_id"] in wanted}
    rows = []
    for record in records:
        example = by_id[record["example_id"]]
        texts = [example["question"], example["answer"], *(record[column] for column in columns)]
        pictures = (f"![]({thumbnail(image_path(project, image), 112)})" for image in example["images"][:1])
        rows.append(["".join(pictures), *map(escape, texts)])
    return _table(["image", "question", "answer", *columns], rows)


def _curves(steps: list[Record], names: Sequence[str]) -> str:
    return " ".join(f"![]({chart({name: [(s['step'], s[name]) for s in steps]}, 'step', name)})" for name in names)
