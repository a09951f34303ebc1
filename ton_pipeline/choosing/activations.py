"""Reads a model's activations: at the deciding position, which ends the opening tag, and at other positions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ton_pipeline.models.last_layer import LastLayer
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.packing import Row
from ton_pipeline.packed.sequences import Ids, Prompt

ROWS_PER_PASS = 8
Model = PackedModel | PlainModel


@dataclass(frozen=True)
class Deciding:
    """For N prompts."""

    gathered_LND: Tensor
    """What attention has gathered in each of the upper L layers: the input of its output projection."""
    hidden_NH: Tensor
    """The hidden state before the last layer's MLP."""


class _Pass(NamedTuple):
    ids_T: Tensor
    paths: list[Tensor]
    run: Callable[[], object]


def last_layer(model: Model, before: Ids) -> LastLayer:
    """For the positions that come right after those tokens. Only Gemma 4's last layer reads the token itself."""
    decoder = model.language_model
    last = LastLayer(decoder, model.model.get_output_embeddings())
    if getattr(decoder, "hidden_size_per_layer_input", 0):
        token_11 = torch.tensor([before[-1:]], device=model.model.device)
        own = decoder.project_per_layer_inputs(decoder.embed_tokens(token_11), decoder.get_per_layer_inputs(token_11))
        last.token_input_P = own[0, 0, -1]
    return last


def at_decision(model: Model, prompts: Sequence[Prompt], opening: Ids, report: Callable[[int], None]) -> Deciding:
    upper = model.language_model.layers[len(model.language_model.layers) // 2 :]
    modules = [layer.self_attn.o_proj if hasattr(layer, "self_attn") else layer.linear_attn.out_proj for layer in upper]
    modules.append(last_layer(model, opening).entry)
    parts, done = list[list[Tensor]](), 0
    for each in _passes(model, [(prompt, opening) for prompt in prompts]):
        parts.append(_inputs(each, modules, torch.stack([path[-1] for path in each.paths])))
        report(done := done + len(each.paths))
    *gathered, hidden_NH = (torch.cat(each) for each in zip(*parts, strict=True))
    widest = max(each.shape[1] for each in gathered)
    return Deciding(torch.stack([pad(each, (0, widest - each.shape[1])) for each in gathered]), hidden_NH)


def elsewhere(model: Model, rows: Sequence[Row], opening: Ids, *, with_prompts: bool) -> Tensor:
    """[T, H]: the hidden states before the last MLP, wherever else a completion's token is chosen.

    `with_prompts` adds those of the prompts' text, which stand for whatever else the model may be asked to write.
    """
    parts, pending, entry = [], iter(rows), last_layer(model, opening).entry
    for each in _passes(model, rows):
        wanted_T = (each.ids_T != model.image_id).cpu() & with_prompts
        for path, (prompt, _) in zip(each.paths, pending, strict=False):
            wanted_T[path[len(prompt.ids) - 1 : -1]] = True
            wanted_T[path[len(prompt.ids) + len(opening) - 1]] = False
        parts += _inputs(each, [entry], wanted_T)
    return torch.cat(parts)


def at_positions(model: Model, rows: Sequence[Row], positions: Sequence[Sequence[int]], entry: Any) -> Tensor:
    """[T, H]: the input of the module `entry` after each row's completion has had so many tokens, row by row."""
    parts, pending = [], zip(rows, positions, strict=True)
    for each in _passes(model, rows):
        places = [
            path[[len(prompt.ids) + position - 1 for position in own]]
            for path, ((prompt, _), own) in zip(each.paths, pending, strict=False)
        ]
        parts += _inputs(each, [entry], torch.cat(places))
    return torch.cat(parts)


def _passes(model: Model, rows: Sequence[Row]) -> Iterator[_Pass]:
    if isinstance(model, PlainModel):
        for inputs in (model.inputs([row]) for row in rows):
            ids_T, run = inputs["input_ids"][0], functools.partial(model.model, **inputs, logits_to_keep=1)
            yield _Pass(ids_T, [torch.arange(len(ids_T))], run)
    else:
        for pack in (model.pack(rows[at : at + ROWS_PER_PASS]) for at in range(0, len(rows), ROWS_PER_PASS)):
            yield _Pass(pack.ids_T, pack.paths, functools.partial(model.hidden, pack))


@torch.no_grad()
def _inputs(forward: _Pass, modules: list[Any], places: Tensor) -> list[Tensor]:
    """Each module's input at those places. The modules are given in the order in which they run."""
    found, places = list[Tensor](), places.to(forward.ids_T.device)
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0, places])))
        forward.run()
    return found
