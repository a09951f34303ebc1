"""What the UI shows of an output: its figures, sample rows with their images, and training curves."""

import re
from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from ton_pipeline.dataset.examples import image_path
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.project import Project
from ton_pipeline.report.pictures import chart, thumbnail
from ton_pipeline.store.artifacts import Artifact
from ton_pipeline.store.tables import Record, read_table
from ton_pipeline.warehouse.query import query

SAMPLES = 6
GAINS = ["think_reward", "skip_reward", "think_tokens", "skip_tokens"]
SHOWN = {
    "dataset": ("examples", ["split", "thought"]),
    "thoughts": ("thoughts", ["thought", "origin"]),
    "pass_rates": ("pass_rates", ["pass_rate"]),
    "corpus": ("corpus", ["thought", "dropped"]),
    "sft": ("corpus", ["thought", "dropped"]),
    "grpo": ("rollouts", ["step", "completion", "reward"]),
    "gains": ("gains", GAINS),
    "choice": ("gains", GAINS),
    "predictions": ("completions", ["checkpoint", "mode", "completion"]),
    "scores": ("scores", ["checkpoint", "mode", "completion", "correct"]),
}
CURVES = {"sft": ["loss"], "grpo": ["reward", "skip_rate", "mean_tokens"]}


def escape(value: object) -> str:
    """Markdown that shows the value as it is, on one line."""
    text = "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text[:400].replace("\r", "").replace("\n", "⏎"))


def metadata(project: Project, node: Node, artifact: Artifact) -> dict[str, Any]:
    shown = {
        **artifact.figures,
        "samples": dg.MetadataValue.md(_samples(project, node, artifact)),
        "seconds": float(artifact.manifest["seconds"]),
        "folder": dg.MetadataValue.path(artifact.folder),
    }
    if node.stage in CURVES:
        shown["curves"] = dg.MetadataValue.md(_curves(read_table(artifact.folder, "steps"), CURVES[node.stage]))
    return shown


def warehouse_metadata(project: Project) -> dict[str, Any]:
    columns = 'experiment, arm, seed, "checkpoint", split, mode, n, accuracy, skip_rate, mean_tokens'
    stats = query(project, f"SELECT {columns} FROM skip_stats LIMIT 200")
    table = _table(stats.columns, [list(map(escape, row)) for row in stats.rows])
    return {"skip_stats": dg.MetadataValue.md(table), "file": dg.MetadataValue.path(project.warehouse)}


def _table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def _samples(project: Project, node: Node, artifact: Artifact) -> str:
    """Rows spread over the whole output, each beside its example."""
    outputs, dataset = Outputs(project), node
    while dataset.parents:
        dataset = next(iter(dataset.parents.values()))
    name, columns = SHOWN[node.stage]  # a model shows the rows that it was trained on, which a parent holds
    examples, holder = outputs.find(dataset), outputs.find(node.parents[name]) if name in node.parents else artifact
    assert examples and holder
    table = pq.ParquetFile(holder.folder / f"{name}.parquet").read()
    records = table.take(sorted({i * (len(table) - 1) // (SAMPLES - 1) for i in range(SAMPLES)})).to_pylist()
    wanted = {record["example_id"] for record in records}
    by_id = {row["example_id"]: row for row in read_table(examples.folder, "examples") if row["example_id"] in wanted}
    rows = []
    for record in records:
        example = by_id[record["example_id"]]
        texts = [example["question"], example["answer"], *(record[column] for column in columns)]
        rows.append([f"![]({thumbnail(image_path(project, example['image_hash']), 112)})", *map(escape, texts)])
    return _table(["image", "question", "answer", *columns], rows)


def _curves(steps: list[Record], names: list[str]) -> str:
    return " ".join(f"![]({chart({name: [(s['step'], s[name]) for s in steps]}, 'step', name)})" for name in names)
