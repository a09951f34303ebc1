"""The least used neuron of a model's last MLP, which an edit takes over. No later layer reads what it writes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ton_pipeline.models.last_layer import LastLayer

CHUNK = 512
"""How many positions are worked on at once."""
UNCHANGED = 0.995
"""The least share of the other positions at which an edit must leave the likeliest token as it was."""
NEAR_TIE = math.log(2)
"""A token whose logit was this close to the highest may take its place, as it may under any rounding."""


class Slot:
    """A neuron adds act(g·x) (u·x) d to the hidden state, where x is the MLP's input. Shapes: T positions, H width."""

    @torch.no_grad()
    def __init__(self, last: LastLayer, hidden_TH: Tensor, taken: Sequence["Slot"] = ()) -> None:
        """Use is measured on those hidden states, which come from before the MLP."""
        self._last, self.mlp = last, last.mlp
        mlp = last.mlp
        use_I = sum(
            (mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)).float().square().sum(0)
            for x in last.before(hidden_TH).split(CHUNK)
        )
        effect_I = use_I * mlp.down_proj.weight.float().square().sum(0)
        effect_I[[slot.index for slot in taken]] = torch.inf
        self.index: int = int(effect_I.argmin())
        self._before = self._copies()

    def weights(self) -> dict[str, Tensor]:
        """Views of g, u and d, by the name of their layer."""
        rows = {name: getattr(self.mlp, name).weight[self.index] for name in ("gate_proj", "up_proj")}
        return rows | {"down_proj": self.mlp.down_proj.weight[:, self.index]}

    @torch.no_grad()
    def write(self, gate_H: Tensor, up_H: Tensor, down_H: Tensor) -> None:
        for weight, value in zip(self.weights().values(), (gate_H, up_H, down_H), strict=True):
            weight.copy_(value)

    @torch.no_grad()
    def silence(self) -> None:
        self.weights()["down_proj"].zero_()

    def restore(self) -> None:
        self.write(*self._before.values())

    def changes(self) -> dict[str, Tensor]:
        """What writing has added to g, u and d."""
        return {name: (weight.float() - self._before[name]).cpu() for name, weight in self.weights().items()}

    @torch.no_grad()
    def unchanged(self, hidden_TH: Tensor) -> float:
        """The share of positions whose likeliest token is the one that the model had before, but for near ties."""
        if not all(weight.isfinite().all() for weight in self.weights().values()):
            return 0.0
        kept = []
        for part_BH in hidden_TH.split(CHUNK):
            token_B1 = self._last.logits(part_BH).argmax(-1, keepdim=True)
            with self._as_before():
                logits_BV = self._last.logits(part_BH)
            kept.append(logits_BV.amax(-1) - logits_BV.gather(-1, token_B1)[:, 0] < NEAR_TIE)
        return float(torch.cat(kept).double().mean())

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        written = self._copies()
        self.restore()
        yield
        self.write(*written.values())

    def _copies(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.weights().items()}
