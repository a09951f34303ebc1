"""Data sets that are folders: which files they have, and which split a file's place stands for."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ton_pipeline.data.rows import split_name

USUAL = ("train", "validation", "test")


def files_in(folder: Path) -> Iterator[Path]:
    """The folder's files in order, without hidden ones and those that macOS adds to archives."""
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(place))
        visible = (name for name in folders if name[0] != "." and name != "__MACOSX")
        folders[:] = sorted(name for name in visible if os.path.realpath(os.path.join(place, name)) not in seen)
        yield from (Path(place, name) for name in sorted(names) if name[0] != ".")


def usual_split(name: str) -> str | None:
    """The split that a name such as `valid`, `val2017` or `test-00000-of-00002.parquet` stands for."""
    word = split_name(re.split(r"[-_.]|(?=\d)", name)[0])
    return word if word in USUAL else None


def split_of_folders(file: Path, root: Path) -> str | None:
    return next(filter(None, map(usual_split, reversed(file.parent.relative_to(root).parts))), None)


def split_of_table(file: Path, root: Path) -> str | None:
    """The split in a table's name or its folder's, as on the Hub. A name such as `testmini` is a split of its own."""
    if split := usual_split(file.name) or split_of_folders(file, root) or usual_split(root.name):
        return split
    words = [*re.split(r"[-_.]", file.stem.lower()), file.parent.name.lower()]
    found = next(
        (
            word
            for word in words
            if re.fullmatch(r"(mini)?(train|test|val|dev|eval)(mini|set|uation|ing|id|idation)?", word)
        ),
        None,
    )
    return found and ("train" if "train" in found else split_name(found))
