"""Divides a pass into parts of about equal work, which run in parallel."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ton_pipeline.packed.backends.cpu import threads
from ton_pipeline.packed.packing import Pack, Row

FEWEST_TOKENS = 128
"""In a part. With fewer, its time goes on reading the weights."""
UNEVEN = 1.2
"""The most tokens in a part, relative to an even share."""


def score_in_parts(
    score: Callable[[Sequence[Row]], Tensor], rows: Sequence[Row], pack: Pack, trained: Sequence[Tensor]
) -> Tensor:
    """`score(rows)`, with gradients for the `trained` weights."""
    parts = divide(pack, threads.workers_for(len(pack.ids_T) // FEWEST_TOKENS))
    if len(parts) == 1:
        return score(rows)
    scored_parts = threads.in_parallel(score, [[rows[index] for index in part] for part in parts], trained)
    by_row: dict[int, Tensor] = {}
    for part, scored in zip(parts, scored_parts, strict=True):
        lengths = [len(rows[index][1]) for index in part]
        by_row.update(zip(part, scored.split(lengths), strict=True))
    return torch.cat([by_row[index] for index in range(len(rows))])


def divide(pack: Pack, count: int) -> list[list[int]]:
    """The rows' indices in `count` even parts, or in one where that cannot be. A part repeats what it shares."""
    ends = sorted((int(path[-1]), len(path), row) for row, path in enumerate(pack.paths))

    def parts(most_tokens: int) -> list[list[int]]:
        filled: list[list[int]] = []
        start = 0
        for end, length, row in ends:
            if not filled or end - start > most_tokens:
                filled.append([])
                start = end - length
            filled[-1].append(row)
        return filled

    sizes = range(max(length for _, length, _ in ends), int(UNEVEN * len(pack.ids_T) / count) + 1)
    least = bisect_left(sizes, True, key=lambda size: len(parts(size)) <= count)
    found = parts(sizes[least]) if least < len(sizes) else []
    return found if len(found) == count else [list(range(len(ends)))]
