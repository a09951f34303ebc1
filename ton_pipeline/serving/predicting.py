"""Answers many questions in batches. A question that cannot be asked costs only its own row."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ton_pipeline.answers.points import Frame
from ton_pipeline.errors import TonError
from ton_pipeline.serving.questions import Question
from ton_pipeline.serving.writing import writing_to

BATCH_SIZE = 64


@dataclass(frozen=True)
class Reply:
    answer: str | None
    """None where the completion has no answer block, or several."""
    thought: str | None
    """Empty for a skip, and None where the completion is not well-formed."""
    skipped: bool
    p_skip: float | None
    """How likely a skip was. Only `ton serve` may leave it out."""
    completion: str
    tokens: int
    frame: Frame
    """The width and height in whose units a point is written."""
    kind: str | None = None
    """The kind of answer that the model was asked for, if any."""
    content: str | None = None
    """What a chat shows: the answer, or for a model that already thought, all that it wrote after the thought."""
    truncated: bool = False
    """The limit on its tokens cut it off."""


Result = Reply | str
"""A reply, or the reason why there is none."""


class Journal:
    """The replies so far, by question. With a file, they outlive the process."""

    def __init__(self, file: Path | None = None, asker: str = "") -> None:
        """`asker` is a hash of the model and the options. Replies that another one got are ignored."""
        self.replies: dict[str, Reply] = {}
        self.outputs: dict[str, list[str]] = {}
        """For the hash of each output file that was written, the hashes of the rows that it answers."""
        self._file, self._asker = file, asker
        for line in file.read_bytes().splitlines() if file and file.exists() else ():
            with contextlib.suppress(ValueError):  # a line that a kill cut short
                owner, key, value = json.loads(line)
                if owner == asker:
                    self.replies[key] = Reply(**value | {"frame": tuple(value["frame"])})
                elif owner == "output":
                    self.outputs[key] = value

    def add(self, replies: dict[str, Reply]) -> None:
        self.replies |= replies
        self._append([[self._asker, key, asdict(reply)] for key, reply in replies.items()])

    def add_output(self, content: str, answered: list[str]) -> None:
        self._append([["output", content, answered]])

    def _append(self, lines: list[list[Any]]) -> None:
        if self._file:
            with writing_to(self._file), self._file.open("a", encoding="utf-8") as out:
                out.writelines("\n" + json.dumps(line) for line in lines)


def predict(
    answer: Callable[[Sequence[Question]], list[Result]],
    questions: Sequence[Question | str],
    batch_size: int,
    journal: Journal,
) -> list[Result]:
    """Answers each distinct question once. A text in place of a question says why its row could not be read."""
    if batch_size < 1:
        raise TonError("The batch size must be at least 1.")
    keys = [question.key() if isinstance(question, Question) else None for question in questions]
    distinct = {key: each for key, each in zip(keys, questions, strict=True) if key and isinstance(each, Question)}
    # Questions about one image come together, so that a batch encodes it once.
    pending = sorted((key for key in distinct if key not in journal.replies), key=lambda key: distinct[key].images_key)
    failed: dict[str, Result] = {}
    with tqdm(total=len(distinct), initial=len(distinct) - len(pending), unit=" questions", smoothing=0) as bar:
        for start in range(0, len(pending), batch_size):
            batch = pending[start : start + batch_size]
            results = dict(zip(batch, answer([distinct[key] for key in batch]), strict=True))
            journal.add({key: result for key, result in results.items() if isinstance(result, Reply)})
            failed |= {key: result for key, result in results.items() if isinstance(result, str)}
            bar.update(len(batch))
    known = failed | journal.replies
    return [known[key] if key else str(question) for key, question in zip(keys, questions, strict=True)]


def added_columns(results: Sequence[Result], own: Sequence[str]) -> dict[str, list[Any]]:
    """The fields of `Reply`, and `error`. Where the table has a column of that name, ours starts with `predicted_`."""
    columns = {f.name: [getattr(r, f.name) if isinstance(r, Reply) else None for r in results] for f in fields(Reply)}
    columns["error"] = [result if isinstance(result, str) else None for result in results]
    taken, added = {name.strip().casefold() for name in own}, {}
    for name, values in columns.items():
        while name in taken:
            name = f"predicted_{name}"
        added[name] = values
    return added
