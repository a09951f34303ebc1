"""Assigns the rows of each source to splits."""

import difflib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.data.files.folders import USUAL
from ton_pipeline.data.rows import Context, Row, Stream
from ton_pipeline.data.settings import DatasetOptions, Source
from ton_pipeline.data.sources import read_source
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.hashing import draw

DEFAULT_FRACTIONS = {"validation": 0.1, "test": 0.2}


@dataclass(frozen=True)
class Feed:
    """Rows of one source, and the splits that they are divided among."""

    rows: Iterable[Row]
    source: Source
    shares: dict[str, float]
    """Each split's share of the rows."""

    def split_of(self, group: str, seed: int) -> str:
        """The split of a group of rows. It goes by the group's hash, so that adding rows moves no old one."""
        position, edge = draw("split", seed, group), 0.0
        for name, share in self.shares.items():
            if position < (edge := edge + share):
                return name
        return next(reversed(self.shares))


def feeds(options: DatasetOptions, context: Context) -> list[Feed]:
    supplied = {name: (rows, options.main) for name, rows in _splits(options.main, context, "dataset").items()}
    for name, source in options.splits.items():
        found = _splits(source, context, f"dataset.splits.{name}")
        if name not in found and len(found) > 1:
            raise TonError(
                f"dataset.splits.{name}: the source has the splits {', '.join(found)}. "
                f"Pick one, as in `use: {{{name}: {next(iter(found))}}}`."
            )
        supplied[name] = (found.get(name) or next(iter(found.values())), source)

    for name in supplied:
        known = not set(re.split(r"[\W_\d]+|mini", name)).isdisjoint(USUAL)
        if not known and (near := difflib.get_close_matches(name, USUAL, 1, 0.7)):
            context.warn(f"The split `{name}` is held out as a split of its own. Did you mean `{near[0]}`?")

    fractions = options.common.fractions
    if fractions is None:
        fractions = DEFAULT_FRACTIONS if supplied.keys() == {"train"} else {}
    # Test comes first, so that changing another fraction leaves it as it is.
    carved = {name: fractions[name] for name in sorted(fractions, key=lambda n: (n != "test", n)) if name != "train"}
    carved = {name: share for name, share in carved.items() if share}
    for name in sorted(carved.keys() & supplied.keys()):
        raise TonError(f"dataset.fractions.{name}: a source supplies this split already. Remove the fraction.")
    for name in sorted(options.common.limit.keys() - supplied.keys() - carved.keys()):
        raise TonError(f"dataset.limit.{name}: there is no such split. {suggest(name, [*supplied, *carved])}")
    rest = 1 - sum(carved.values())
    training = carved | ({"train": rest} if rest > 1e-6 else {})
    return [
        Feed(
            _shuffled(rows, context.seed) if options.common.limit and isinstance(rows, list) else rows,
            source,
            training if name == "train" else {name: 1.0},
        )
        for name, (rows, source) in supplied.items()
    ]


def _splits(source: Source, context: Context, key: str) -> dict[str, Iterable[Row]]:
    rows = read_source(source, context)
    lists: dict[str, list[Row]] = {}
    for row in () if isinstance(rows, Stream) else rows:
        lists.setdefault(row.split, []).append(row)
    found: dict[str, Iterable[Row]] = rows.splits if isinstance(rows, Stream) else dict(lists)
    if not found:
        raise TonError(f"{key}: the source `{source.source}` gave no rows. Check its `path`.")
    for ours, theirs in (source.use or {}).items():
        if theirs not in found:
            raise TonError(f"{key}.use.{ours}: the source has no split `{theirs}`. {suggest(theirs, found)}")
    return {ours: found[theirs] for ours, theirs in source.use.items()} if source.use else found


def _shuffled(rows: list[Row], seed: int) -> list[Row]:
    """The rows in an order that depends on each row's content alone, and keeps a source's groups together."""

    def place(row: Row) -> float:
        if row.group:
            return draw("sample", seed, row.group)
        names = [
            image.name
            if isinstance(image, Path)
            else hashlib.sha256(image if isinstance(image, bytes) else image.tobytes()).hexdigest()
            for image in row.images
        ]
        return draw("sample", seed, names, row.question)

    return sorted(rows, key=place)
