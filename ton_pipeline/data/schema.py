"""The tables of the dataset stage, and how a source's own columns join them."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ton_pipeline.data.settings import Aitz, column_name, parse_dataset
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import INT, TEXT, Table

ORIGINS = Table("origins", {"example_id": TEXT, "source_row": TEXT, "source_image": TEXT}, incidental=True)
EXAMPLES: Table = Table(
    "examples",
    {
        **dict.fromkeys(("example_id", "split", "question", "answer", "kind", "thought", "image_hash"), TEXT),
        "images": pa.list_(TEXT),
    },
    name="examples",
    description="One row for each example, with its source's own columns.",
    labels=["experiment"],
    select=lambda artifact: f"FROM {EXAMPLES.scan(artifact)} JOIN {ORIGINS.scan(artifact)} USING (example_id)",
    added={"source_row": TEXT, "source_image": TEXT},
    own_columns=True,
)
COPIES = Table(
    "copies",
    {"image_hash": TEXT, "train_image_hash": TEXT},
    incidental=True,
    name="image_copies",
    description="Held-out images that are an image of train or validation, resized or compressed again.",
    labels=["experiment"],
)
TURNS = Table(
    "turns",
    {"example_id": TEXT, "position": INT, "role": TEXT, "text": TEXT, "images": INT},
    name="turns",
    description="What comes before an example's question: its system prompt, and its conversation's earlier turns.",
    labels=["experiment"],
)
SEEN = Table(
    "seen",
    {"example_id": TEXT, "matched_by": TEXT},
    incidental=True,
    name="seen_in_training",
    description="Held-out examples that train has too, and test examples that validation has. No figure counts them.",
    labels=["experiment"],
)
REJECTS = Table(
    "rejects",
    {"source_row": TEXT, "reason": TEXT},
    name="rejects",
    description="Rows and examples that a stage set aside.",
    labels=["experiment", "arm", "seed", "stage"],
)


def _groups(artifact: Artifact) -> str:
    """The query of each example's group: its value of `group_by`, or else its source's group, or else its image."""
    options, own = parse_dataset(artifact.parameters["dataset"]), EXAMPLES.open(artifact).schema_arrow.names
    names = [column_name(options.common.group_by)] if options.common.group_by else []
    names = [f"source_{name}" if name in EXAMPLES.columns else name for name in names]
    names += ["episode"] * any(isinstance(source, Aitz) for source in options.sources())
    groups = [f"""nullif(lower(trim(examples_file."{name}"::TEXT)), '')""" for name in names if name in own]
    groups += ["groups_file.group_id", "image_hash"]
    rows = f"{EXAMPLES.scan(artifact)} JOIN {GROUPS.scan(artifact)} USING (example_id)"
    return f"SELECT example_id, coalesce({', '.join(groups)}) AS group_id FROM {rows}"


GROUPS: Table = Table(
    "groups",
    {"example_id": TEXT, "group_id": TEXT},
    incidental=True,
    name="example_groups",
    description="The group of each example. Intervals allow for the examples of a group being alike.",
    labels=["experiment"],
    select=_groups,
)

_TAKEN = {*EXAMPLES.columns, "experiment", "source_row", "source_image"}
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?")


def with_own_columns(table: pa.Table, rows: Sequence[dict[str, Any]]) -> pa.Table:
    """The table with the columns of `rows` added, under names that SQL takes and that are not in use."""
    for written in sorted({name for row in rows for name in row}):
        name = column_name(written) or "column"
        while name in _TAKEN or name in table.column_names:
            name = f"source_{name}"
        table = table.append_column(name, _array([row.get(written) for row in rows]))
    return table


def _array(values: list[Any]) -> pa.Array:
    """A column of numbers where that changes no value's spelling, and otherwise of text."""
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, bool) for value in given):
        return pa.array(values, pa.bool_())
    if given and all(isinstance(value, float) or _PLAIN_NUMBER.fullmatch(str(value)) for value in given):
        whole = not any(isinstance(value, float) or "." in str(value) for value in given)
        return pa.array([None if value is None else int(value) if whole else float(value) for value in values])
    return pa.array([None if value is None else _text(value) for value in values], pa.string())


def _text(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
    return text.encode(errors="replace").decode()
