"""Any data set on the Hugging Face Hub, at its pinned commit."""

from collections.abc import Iterable, Iterator
from typing import Any

import datasets

from ton_pipeline.dataset.records import Mapper, offer_labels
from ton_pipeline.dataset.rows import Context, Row, Stream, split_name
from ton_pipeline.dataset.table_files import Entry
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.dataset_keys import Hub


def read(options: Hub, context: Context) -> Iterable[Row] | Stream:
    """A sample is streamed. Otherwise the whole is downloaded, and stays in the Hub client's cache."""
    datasets.disable_progress_bars()
    commit = context.commits[f"{options.name}@{options.revision}"]
    streaming = context.sampled and not options.offer_labels
    try:
        loaded = datasets.load_dataset(options.name, options.config, revision=commit, streaming=streaming)
    except (ValueError, OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise TonError(f"dataset.name: `{options.name}` did not load: {error}") from error
    mapper = Mapper(options, context.project.path(options.image_root or "."), options.name)
    splits: dict[str, Iterable[Row]] = {
        split_name(name): mapper.rows(_entries(str(name), part), split_name(name)) for name, part in loaded.items()
    }
    if not options.offer_labels:
        return Stream(splits)
    rows = [row for part in splits.values() for row in part]
    offer_labels(rows)
    return rows


def _entries(split: str, part: Any) -> Iterator[Entry]:
    """Images stay bytes, so that one broken image rejects one row. Class numbers become their names."""
    features = dict(part.features or {})
    for name, feature in features.items():
        if isinstance(feature, datasets.Image):
            part = part.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            part = part.cast_column(name, datasets.List(datasets.Image(decode=False)))
    labels = {name: feature.names for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)}
    for number, cells in enumerate(part, 1):
        named = {
            name: names[cells[name]] if (cells[name] or 0) >= 0 and cells[name] is not None else None
            for name, names in labels.items()
        }
        yield Entry(f"{split} row {number}", {name: _fetched(cell) for name, cell in (cells | named).items()})


def _fetched(cell: Any) -> Any:
    """An image that is a file of its own in the repository has an address and no bytes."""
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
