"""Writes the choice to skip into one neuron of a model's last MLP, so that plain greedy decoding follows it.

It takes a `Slot`, and adds act(g·x) (u·x) d to the hidden state, where x is the MLP's input:

    g opens at the deciding position and nowhere else,
    u gives the change of margin that a prompt needs, and
    d raises the logit of a skip's first token, and keeps the order of those that may start a thought.

No later layer reads the result, so thoughts and answers stay as they were measured. A margin is the logit of a skip's
first token less the highest other logit. Shapes: N prompts, T other positions, H the hidden state, V the vocabulary.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ton_pipeline.choosing.slot import CHUNK, Slot
from ton_pipeline.models.last_layer import LastLayer

OPEN, SHUT = 16.0, -32.0
"""The gate's input at the deciding position, and the most that it is elsewhere."""
GATE_RIDGE, GATE_ROUNDS, CONVERGED = 1e-4, 100, 1e-6
GATE_STEP_SIZES = tuple(0.5**halvings for halvings in range(12))
"""Each round takes the best of these. Whole steps alone can go in circles, and end on a gate that opens elsewhere."""
RESCALINGS = 3
RIDGE = 0.1
"""Of the fit of u, against the variance of the features."""
STARTS = 4
"""How many of each prompt's likeliest tokens keep their order."""


class SkipNeuron:
    """It is silent until `write` is called."""

    @torch.no_grad()
    def __init__(
        self, last: LastLayer, skip: int, deciding_NH: Tensor, negatives_TH: Tensor, taken: Sequence[Slot] = ()
    ) -> None:
        """`skip` is a skip's first token. The tensors are hidden states before the last MLP."""
        self._last, self._skip, self._deciding_NH = last, skip, deciding_NH
        self._head, self._logits = last.head, last.logits
        mlp, input_NH, input_TH = last.mlp, last.before(deciding_NH), last.before(negatives_TH)
        self.slot = Slot(last, torch.cat([deciding_NH, negatives_TH]), taken)
        self.slot.silence()

        self._gate_H = _gate(input_NH.double(), input_TH.double())
        self._down_H = self._direction()
        self._margin_N = self.margins()
        features_NH = mlp.act_fn(input_NH.double() @ self._gate_H)[:, None] * input_NH / last.divisor(deciding_NH)
        variance_H = features_NH.var(0) + 1e-6 * features_NH.square().mean() + 1e-100  # the gate may never open
        self._whitened_NH = features_NH / (variance_H + 0.01 * variance_H.mean()) / features_NH.shape[1]
        self._kernel_NN = (self._whitened_NH @ features_NH.T).cpu()

    def predictor(self, seen_N: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from target margins of the seen prompts to the margins that the others would then get."""
        smoother = torch.linalg.solve(_ridged(self._kernel_NN[seen_N][:, seen_N]), self._kernel_NN[seen_N][:, ~seen_N])
        return lambda target: self._margin_N[~seen_N] + (target - self._margin_N[seen_N]) @ smoother

    @torch.no_grad()
    def write(self, target_N: Tensor) -> None:
        dual_N = torch.linalg.solve(_ridged(self._kernel_NN), target_N - self._margin_N)
        up_H, meant_N = dual_N.to(self._whitened_NH) @ self._whitened_NH, self._kernel_NN @ dual_N
        self.slot.write(self._gate_H, up_H, self._down_H)
        # A norm after the MLP shrinks what the neuron writes, and more so the more it writes.
        for _ in range(RESCALINGS if self._last.after else 0):
            reached = (self.margins() - self._margin_N) @ meant_N / (meant_N @ meant_N).clamp(min=1e-12)
            self.slot.weights()["up_proj"].div_(float(reached.clamp(0.5, 2)))

    def margins(self) -> Tensor:
        return self._skip_less(torch.amax)

    def p_skip(self, margin_N: Tensor) -> Tensor:
        """The probability of the skip's first token, if the prompts had these margins."""
        return (margin_N + self._skip_less(torch.logsumexp) - self.margins()).sigmoid()

    @torch.no_grad()
    def _skip_less(self, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """For each prompt, the skip's logit less a reduction of the other logits."""
        parts = []
        for logits_BV in map(self._logits, self._deciding_NH.split(CHUNK)):
            skip_B = logits_BV[:, self._skip].clone()
            logits_BV[:, self._skip] = -torch.inf
            parts.append(skip_B - reduce(logits_BV, -1))
        return torch.cat(parts).cpu().double()

    def _direction(self) -> Tensor:
        """The d that adds 1 to the skip's logit, 0 to those of likely tokens, and as little as it can to all others."""
        scale_H = self._last.scale(torch.ones_like(self._deciding_NH[0]))
        likely = [self._logits(part).topk(STARTS).indices for part in self._deciding_NH.split(CHUNK)]
        tokens, counts = torch.cat(likely).unique(return_counts=True)
        kept = [token for token in tokens[counts.argsort(descending=True, stable=True)].tolist() if token != self._skip]
        fixed_CH = self._head.weight[[self._skip, *kept[: len(scale_H) // 4]]].double() * scale_H
        moment_HH = sum(rows.float().T @ rows.float() for rows in self._head.weight.split(8 * CHUNK))
        ridge = 1 if self._last.after else 1e-6  # a long d would crowd the other neurons out of a norm after the MLP
        free_HC = torch.linalg.solve(_ridged(scale_H[:, None] * moment_HH * scale_H, ridge, relative=True), fixed_CH.T)
        direction_H: Tensor = free_HC @ torch.linalg.pinv(fixed_CH @ free_HC, hermitian=True)[:, 0]
        return direction_H


def _gate(positives_NH: Tensor, negatives_TH: Tensor) -> Tensor:
    """Minimises mean (g·x - OPEN)² at the decisions + mean max(0, g·x - SHUT)² elsewhere, by Newton's method."""
    weight = 100 / len(negatives_TH)  # one position that is not shut spoils a completion
    moment_HH, pull_H = positives_NH.T @ positives_NH / len(positives_NH), OPEN * positives_NH.mean(0)
    moment_HH += (
        GATE_RIDGE * len(moment_HH) ** 0.5 * (negatives_TH.square().mean(0) + positives_NH.square().mean(0)).diag()
    )
    gate_H, sizes_K1 = torch.zeros_like(pull_H), pull_H.new_tensor(GATE_STEP_SIZES)[:, None]
    for _ in range(GATE_ROUNDS):
        active_SH = negatives_TH[negatives_TH @ gate_H > SHUT]
        system_HH = moment_HH + weight * active_SH.T @ active_SH
        step_H = torch.linalg.solve(system_HH, pull_H + weight * SHUT * active_SH.sum(0)) - gate_H
        if step_H @ system_HH @ step_H < CONVERGED:
            break
        tried_KH = gate_H + sizes_K1 * step_H
        loss_K = (tried_KH * (tried_KH @ moment_HH - 2 * pull_H)).sum(1)
        loss_K += weight * (tried_KH @ negatives_TH.T - SHUT).clamp(min=0).square().sum(1)
        gate_H = tried_KH[loss_K.argmin()]
    return gate_H


def _ridged(square: Tensor, ridge: float = RIDGE, *, relative: bool = False) -> Tensor:
    size = square.diag().mean() if relative else 1
    return square + ridge * size * torch.eye(len(square), dtype=square.dtype, device=square.device)
