"""The activations that the stop is fitted on. They lie on disk, and only one file of them is in memory at a time.

Shapes: T positions, H the hidden size.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ton_pipeline.choosing import activations
from ton_pipeline.choosing.thought import Thought
from ton_pipeline.models.last_layer import LastLayer
from ton_pipeline.models.paragraphs import paragraphs_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Ids, Prompt

THOUGHTS_PER_FILE = 8
SAMPLED = 32
"""Of each completion, how many positions are kept at random. The thoughts of the first file keep all."""
CLASS_WEIGHT = 4.0
"""Of a thought's settled points together, and of its others. So a long thought counts no more than a short one."""
UNSEEN = -1
"""The fold of a thought that is only scored."""
_LIKE_A_POINT = re.compile(r"[\n.>]")
"""A position after such a token is always kept: it ends a line, a sentence or a tag."""


class States(NamedTuple):
    hidden_TH: Tensor
    """Before the last MLP."""
    fold_T: Tensor
    weight_T: Tensor
    """Above zero at the points, which come in the order of their thoughts. The edit must leave all else alone."""
    settled_T: Tensor


@dataclass(frozen=True)
class StateFiles:
    files: list[Path]
    device: torch.device

    def __iter__(self) -> Iterator[States]:
        return (States(**load_file(file, str(self.device))) for file in self.files)


def store_states(
    model: activations.Model,
    last: LastLayer,
    prompter: Prompter,
    thoughts: Sequence[tuple[Thought, Callable[[], Prompt], int]],
    folder: Path,
    progress: Callable[[str, int, int], None],
) -> StateFiles:
    """Each thought comes with a function that gives its prompt, and its fold. A file that exists is not made again."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for start in range(0, len(thoughts), THOUGHTS_PER_FILE):
        files.append(file := folder / f"{start}.safetensors")
        batch = thoughts[start : start + THOUGHTS_PER_FILE]
        if not file.exists():
            parts = [
                _states(model, last, prompter, thought, prompt(), fold, SAMPLED if start else len(thought.ids))
                for thought, prompt, fold in batch
            ]
            joined = States(*(torch.cat(column) for column in zip(*parts, strict=True)))
            save_file(joined._asdict(), draft := file.with_suffix(".draft"))
            draft.replace(file)
        progress("activations", start + len(batch), len(thoughts))
    return StateFiles(files, model.model.device)


def _states(
    model: activations.Model,
    last: LastLayer,
    prompter: Prompter,
    thought: Thought,
    prompt: Prompt,
    fold: int,
    sampled: int,
) -> States:
    points = [point.tokens for point in thought.points]
    if fold == UNSEEN:
        rows, positions = [(prompt, thought.ids[: max(points)])], [points]
    else:
        others = [at for at in _others(prompter, thought.ids, 0, sampled) if at not in points]
        rows, positions = [(prompt, thought.ids)], [points + others]
    if stopped := thought.stopped_ids:
        rows.append((prompt, stopped))
        positions.append(_others(prompter, stopped, len(commonprefix([stopped, thought.ids])) + 1, sampled))
    hidden_TH = activations.at_positions(model, rows, positions, last.entry).cpu()

    sizes, rest = Counter(point.settled for point in thought.points), len(hidden_TH) - len(points)
    return States(
        hidden_TH,
        torch.full((len(hidden_TH),), fold),
        torch.tensor([CLASS_WEIGHT / sizes[point.settled] for point in thought.points] + [0.0] * rest),
        torch.tensor([point.settled for point in thought.points] + [False] * rest),
    )


def _others(prompter: Prompter, ids: Ids, start: int, sampled: int) -> list[int]:
    """Positions from `start` on where the edit must do nothing. Where the tag comes anyway, it is free to act."""
    everywhere, closing = range(start, len(ids)), paragraphs_of(prompter).closing
    alike = {at for at in everywhere if not at or _LIKE_A_POINT.search(prompter.spelled(ids[at - 1 : at]))}
    chosen = alike.union(random.Random(len(ids)).sample(everywhere, min(sampled, len(everywhere))))
    return [at for at in sorted(chosen) if ids[at] != closing]
