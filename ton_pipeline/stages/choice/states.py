"""Reads a model's activations: at the deciding position, which ends the opening tag, and at the other positions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ton_pipeline.modeling.packed import PackedModel
from ton_pipeline.modeling.packing import Pack, Row
from ton_pipeline.modeling.sequences import Ids, Prompt

ROWS_PER_PASS = 8


@dataclass(frozen=True)
class Deciding:
    """For N prompts."""

    gathered_LND: Tensor
    """What attention has gathered in each of the upper L layers: the input of `o_proj`."""
    hidden_NH: Tensor
    """The hidden state before the last layer's MLP."""


def at_decision(model: PackedModel, prompts: Sequence[Prompt], opening: Ids, report: Callable[[int], None]) -> Deciding:
    layers = model.language_model.layers
    modules = [*(layer.self_attn.o_proj for layer in layers[len(layers) // 2 :]), layers[-1].post_attention_layernorm]
    parts: list[list[Tensor]] = []
    for pack in _packs(model, [(prompt, opening) for prompt in prompts]):
        parts.append(_inputs(model, pack, modules, torch.stack([path[-1] for path in pack.paths])))
        report(min(len(parts) * ROWS_PER_PASS, len(prompts)))
    *gathered, hidden_NH = (torch.cat(each) for each in zip(*parts, strict=True))
    return Deciding(torch.stack(gathered), hidden_NH)


def elsewhere(model: PackedModel, rows: Sequence[Row], opening: Ids, *, with_prompts: bool) -> Tensor:
    """[T, H]: the hidden states before the last MLP, wherever else a completion's token is chosen.

    `with_prompts` adds those of the prompts' text, which stand for whatever else the model may be asked to write.
    """
    parts, pending = [], iter(rows)
    for pack in _packs(model, rows):
        wanted_T = (pack.ids_T != model.image_id).cpu() & with_prompts
        for path, (prompt, _) in zip(pack.paths, pending, strict=False):
            wanted_T[path[len(prompt.ids) - 1 : -1]] = True
            wanted_T[path[len(prompt.ids) + len(opening) - 1]] = False
        parts += _inputs(model, pack, [model.language_model.layers[-1].post_attention_layernorm], wanted_T)
    return torch.cat(parts)


def _packs(model: PackedModel, rows: Sequence[Row]) -> Iterator[Pack]:
    return (model.pack(rows[at : at + ROWS_PER_PASS]) for at in range(0, len(rows), ROWS_PER_PASS))


@torch.no_grad()
def _inputs(model: PackedModel, pack: Pack, modules: list[Any], places: Tensor) -> list[Tensor]:
    """Each module's input at those places. The modules are given in the order in which they run."""
    found: list[Tensor] = []
    with ExitStack() as stack:
        for module in modules:
            hook = module.register_forward_pre_hook(
                lambda _, inputs: found.append(inputs[0][0, places.to(model.device)])
            )
            stack.enter_context(hook)
        model.hidden(pack)
    return found
