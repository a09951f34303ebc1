"""Any data set on the Hugging Face Hub, at its pinned commit."""

from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np

from ton_pipeline.data.files.parquet import named_classes
from ton_pipeline.data.files.tables import Entry
from ton_pipeline.data.records.conversion import Mapper, offer_labels
from ton_pipeline.data.rows import Context, Row, Stream, split_name
from ton_pipeline.data.settings import Hub
from ton_pipeline.errors import TonError

WHOLE_GB = 20
"""For a sample, a data set up to this size is downloaded whole. A larger one is streamed."""
BUFFER = 2000


def read(options: Hub, context: Context) -> Iterable[Row] | Stream:
    """What is downloaded stays in the Hub client's cache."""
    datasets.disable_progress_bars()
    sampled = context.sampled and not options.offer_labels
    loaded = _load(options, context, streaming=sampled)
    if sampled and max(part.info.download_size or 0 for part in loaded.values()) > WHOLE_GB * 1e9:
        loaded = {name: part.shuffle(abs(context.seed), buffer_size=BUFFER) for name, part in loaded.items()}
        context.warn(
            f"`{options.name}` is over {WHOLE_GB} GB, so its sample comes from the start of files that are drawn at "
            "random. If its rows are sorted, check the sample's mix of answers."
        )
    elif sampled:
        loaded = _load(options, context, streaming=False)
    mapper = Mapper(options, context, context.project.path(options.image_root or "."), options.name)
    splits: dict[str, Iterable[Row]] = {
        split_name(name): mapper.rows(_entries(str(name), part, context.seed if sampled else None), split_name(name))
        for name, part in loaded.items()
    }
    if not options.offer_labels:
        return Stream(splits)
    rows = [row for part in splits.values() for row in part]
    offer_labels(rows)
    return rows


def _load(options: Hub, context: Context, *, streaming: bool) -> Any:
    commit = context.commits[f"{options.name}@{options.revision}"]
    try:
        return datasets.load_dataset(options.name, options.config, revision=commit, streaming=streaming)
    except (ValueError, OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise TonError(f"dataset.name: `{options.name}` did not load: {error}") from error


def _entries(split: str, part: Any, seed: int | None) -> Iterator[Entry]:
    """A split's records, shuffled if there is a seed. Images stay bytes, so that a broken one rejects only its row."""
    features = dict(part.features or {})
    for name, feature in features.items():
        if isinstance(feature, datasets.Image):
            part = part.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            part = part.cast_column(name, datasets.List(datasets.Image(decode=False)))
    labels = {name: feature.names for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)}
    numbered: Iterable[tuple[int, dict[str, Any]]] = enumerate(part)
    if seed is not None and isinstance(part, datasets.Dataset):
        numbered = ((int(n), part[int(n)]) for n in np.random.default_rng(abs(seed)).permutation(len(part)))
    for index, cells in numbered:
        named = named_classes(cells, labels)
        yield Entry(f"{split} row {index + 1}", {name: _fetched(cell) for name, cell in named.items()})


def _fetched(cell: Any) -> Any:
    """Downloads an image that is a file of its own in the repository, and so has an address and no bytes."""
    if isinstance(cell, list):
        return [_fetched(item) for item in cell]
    if (
        isinstance(cell, dict)
        and cell.keys() == {"bytes", "path"}
        and not cell["bytes"]
        and "://" in (cell["path"] or "")
    ):
        with datasets.utils.file_utils.xopen(cell["path"], "rb") as file:
            return file.read()
    return cell
