"""Many prompts and completions as one row, in which every shared prefix stands once.

The rows form a tree. A group shares its prompt, skips share their empty think block, equal completions share
everything, and questions about one image share that image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path

import torch
from torch import Tensor

from ton_pipeline.packed.attention import Branch, TreeLayout
from ton_pipeline.packed.sequences import Ids, Prompt

Row = tuple[Prompt, Ids]


@dataclass(frozen=True)
class Pack:
    """Rows as one sequence of T tokens, with their positions on each of A axes."""

    ids_T: Tensor
    positions_AT: Tensor
    images: list[Path]
    """In the order of their tokens."""
    layout: TreeLayout
    paths: list[Tensor]
    """For each row, where its tokens lie."""


def pack_rows(
    rows: Sequence[Row],
    positions: Callable[[Prompt], Tensor],
    image_id: int,
    device: torch.device,
    tree_layout: Callable[[Sequence[Branch], Tensor, torch.device], TreeLayout] = TreeLayout,
) -> Pack:
    """In sorted order, each row shares its longest prefix with the row before it, and adds the rest as a branch."""
    numbers: dict[tuple[Path, ...], int] = {}
    prompts: dict[Prompt, tuple[Ids, Tensor]] = {}
    for prompt, _ in rows:
        if prompt not in prompts:
            # All images have the same token id, so for comparing rows each prompt's images get an id of their own.
            number = numbers.setdefault(prompt.images, -1 - len(numbers))
            prompts[prompt] = tuple(number if token == image_id else token for token in prompt.ids), positions(prompt)
    sequences = [prompts[prompt][0] + completion for prompt, completion in rows]

    ids: list[int] = []
    images: list[Path] = []
    places, branches = [], []
    paths = [torch.empty(0, dtype=torch.long)] * len(rows)
    previous: Ids = ()
    path = paths[0]
    for index in sorted(range(len(rows)), key=sequences.__getitem__):
        (prompt, completion), tokens = rows[index], sequences[index]
        shared = len(commonprefix([previous, tokens]))
        new = tokens[shared:]
        path = paths[index] = torch.cat([path[:shared], torch.arange(len(ids), len(ids) + len(new))])
        previous = tokens
        if new:
            prompt_AP = prompts[prompt][1]
            following_AC = prompt_AP[:, -1:] + torch.arange(1, len(completion) + 1)
            places.append(torch.cat([prompt_AP, following_AC], dim=1)[:, shared:])
            images += prompt.images if min(new) < 0 else ()
            ids += (image_id if token < 0 else token for token in new)
            branches.append(Branch(path, len(new)))
    ids_T, positions_AT = torch.tensor(ids), torch.cat(places, dim=1).to(device)
    return Pack(ids_T.to(device), positions_AT, images, tree_layout(branches, ids_T == image_id, device), paths)
