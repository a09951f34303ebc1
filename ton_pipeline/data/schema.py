"""The tables of the dataset stage."""

import pyarrow as pa

from ton_pipeline.data.settings import Aitz, column_name, parse_dataset
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import TEXT, Table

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
    description="Held-out images that are a training image resized or compressed again.",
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
    """The column of `group_by`, or else the group that the source gave, or else the image."""
    options, own = parse_dataset(artifact.parameters["dataset"]), EXAMPLES.open(artifact).schema_arrow.names
    names = [column_name(options.common.group_by)] if options.common.group_by else []
    names = [f"source_{name}" if name in EXAMPLES.columns else name for name in names]
    names += ["episode"] * any(isinstance(source, Aitz) for source in options.sources())
    groups = [f"""nullif(lower(trim(examples_file."{name}"::TEXT)), '')""" for name in names if name in own]
    rows = EXAMPLES.scan(artifact)
    if GROUPS.file_name in artifact.manifest["files"]:  # release 0.1 did not write it
        groups, rows = [*groups, "groups_file.group_id"], f"{rows} JOIN {GROUPS.scan(artifact)} USING (example_id)"
    return f"SELECT example_id, coalesce({', '.join([*groups, 'image_hash'])}) AS group_id FROM {rows}"


GROUPS: Table = Table(
    "groups",
    {"example_id": TEXT, "group_id": TEXT},
    incidental=True,
    name="example_groups",
    description="The group of each example. Intervals allow for the examples of a group being alike.",
    labels=["experiment"],
    select=_groups,
)
