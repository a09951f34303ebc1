"""What sources yield, before images are read and splits are made."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.project import Project

ImageSource = Path | bytes | Image.Image

NOTES = {
    "history": "have a system prompt or earlier turns",
    "no_gold": "have no gold",
    "reply": "take their gold from the reply in the file",
    "wrong_reply": "have a reply that does not reach their gold, whose thought is not used",
    "pairs": "come from records with several questions",
    "passage": "have a passage or an instruction from another column put before the question",
    "instruction": "have a request about the reply's format, or a stock system prompt, taken out",
    "options": "have their options lettered in the question",
    "accepted": "accept several answers",
    "worked_solution": "have their answer taken from a worked solution",
    "rounded": "have a float's noise rounded from their answer",
    "pixels": "have coordinates scaled to 0 to 1",
}
"""The ways in which a row may differ from its cells as they stand. The summary of a dataset counts them."""


@dataclass(slots=True)
class Row:
    """One question with its answer, as a source yields it."""

    images: Sequence[ImageSource]
    question: str
    answer: str
    thought: str | None = None
    split: str = "train"
    columns: dict[str, Any] = field(default_factory=dict)
    """Your own columns. They reach the `examples` table."""
    kind: str | None = None
    """Overrides `dataset.kind` for this row."""
    group: str | None = None
    """Rows of one group stay in one split."""
    where: str = ""
    """Where a user finds the row, for the `rejects` table."""
    problem: str | None = None
    """Why the row is to be rejected, if the source knows already."""
    options: Sequence[str] | None = None
    """For multiple choice. They are lettered in the question, and the answer is a letter, an index or an option."""
    history: tuple[Turn, ...] = ()
    """What comes before the question: a system prompt, and earlier turns."""
    notes: tuple[str, ...] = field(default=(), init=False)
    verbatim: bool = field(default=False, init=False)
    """The question keeps its white space."""
    is_last: bool = field(default=True, init=False)
    """No later question of its conversation follows."""
    option_labels: Sequence[str] = field(default=(), init=False)
    """What the file itself calls each option, where it does."""
    typed_number: bool = field(default=False, init=False)
    """The file stores the answer as a number."""
    sized_box: bool = field(default=False, init=False)
    """The answer's last columns are a width and a height."""

    def note(self, *names: str) -> None:
        """Records which of `NOTES` apply to the row."""
        self.notes = tuple(dict.fromkeys((*self.notes, *names)))


class BadRecordError(Exception):
    """Why a row is rejected."""


@dataclass(frozen=True)
class Stream:
    """Rows that are read on demand, for each split. A limit takes the first ones, so a source shuffles them for it."""

    splits: dict[str, Iterable[Row]]


@dataclass(frozen=True)
class Context:
    """What a source is given besides its own settings."""

    project: Project
    seed: int = 0
    sampled: bool = False
    """Only some rows are wanted."""
    commits: dict[str, str] = field(default_factory=dict)
    """The pinned commit of each Hub data set, by `name@revision`."""
    warn: Callable[[str], None] = lambda text: None
    columns: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """Sources record here which columns of each file play which role."""
    optional_golds: bool = False

    def require(self, *downloads: tuple[Path, str]) -> None:
        """Stops unless the user has put each download, given by its path and its address, in its place."""
        missing = [
            f"\n  Download {address}\n    so that this exists: {path}"
            for path, address in downloads
            if not path.exists()
        ]
        if missing:
            raise TonError(f"The data is not there yet. Point `path` to your copy, or fetch it.{''.join(missing)}")


def split_name(written: object) -> str:
    name = unicodedata.normalize("NFKC", str(written)).strip().removesuffix(".").lower()
    aliases = {"training": "train", "val": "validation", "valid": "validation", "dev": "validation", "testing": "test"}
    return aliases.get(name, name)
