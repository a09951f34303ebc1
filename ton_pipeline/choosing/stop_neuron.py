"""Writes the stop into one neuron of a model's last MLP, so that plain decoding follows it at any temperature.

It takes a `Slot`, and adds act(g·x) (u·x) d to the hidden state, where x is the MLP's input:

    g is the probe less its threshold, and so steep that the neuron adds nothing at all below the threshold,
    u gives about 1 everywhere, and
    d outweighs the rest of the hidden state, and leaves the closing tag as the only likely token.

Shapes: T positions, H the hidden size, V the vocabulary.
"""

import torch
from torch import Tensor

from ton_pipeline.choosing.slot import CHUNK, Slot
from ton_pipeline.choosing.stop_probe import StopProbe
from ton_pipeline.models.last_layer import LastLayer

SLOPE, BAND = 400.0, 0.05
"""The gate's input for each unit of score. Within `BAND` of the threshold, the neuron is partly open."""
PUSH = 4.0
"""How many times it outweighs the hidden state at the upper edge of that band."""
STEPS, POSITIONS_PER_STEP = 80, 4


def write_stop(slot: Slot, last: LastLayer, probe: StopProbe, threshold: float, closing: int, at_TH: Tensor) -> None:
    """`threshold` is a score, and `at_TH` has the hidden states of some points."""
    gate_H = SLOPE * (probe.weights_H - threshold * probe.one_H)
    slot.write(gate_H, probe.one_H, _push(last, closing, at_TH) / (SLOPE * BAND))


@torch.no_grad()
def chance_of_closing(last: LastLayer, closing: int, hidden_TH: Tensor, temperature: float) -> Tensor:
    """[T]: how likely the model is to write the closing tag at each of these positions."""
    parts = (last.logits(part_BH) / max(temperature, 1e-3) for part_BH in hidden_TH.split(CHUNK))
    return torch.cat([logits_BV.softmax(-1)[:, closing].clone() for logits_BV in parts])


@torch.enable_grad()
def _push(last: LastLayer, closing: int, at_TH: Tensor) -> Tensor:
    """The vector of its size that gives the closing tag the widest lead over all other tokens, by gradient descent."""
    size = PUSH * last.rival_size(at_TH)
    start_H = last.head.weight[closing].double() * last.scale(torch.ones_like(at_TH[0]))
    direction_H = _unit(start_H.detach().float()).requires_grad_()
    optimizer, token_1 = torch.optim.Adam([direction_H]), torch.tensor([closing], device=at_TH.device)
    batches = at_TH.split(POSITIONS_PER_STEP)
    for step in range(STEPS):
        logits_BV = last.logits(batches[step % len(batches)], size * _unit(direction_H).to(at_TH.dtype))
        lead_B = logits_BV[:, closing] - logits_BV.index_fill(1, token_1, -torch.inf).logsumexp(-1)
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / STEPS)
        optimizer.zero_grad()
        (-lead_B.mean()).backward()
        optimizer.step()
    return size * _unit(direction_H.detach())


def _unit(values_H: Tensor) -> Tensor:
    return values_H / values_H.square().mean().sqrt()
