"""A linear probe that predicts from a prompt's activations whether a thought pays. N counts the labelled examples.

It is a logistic regression in kernel form, so its cost depends on the number of examples and not on the model's width.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

STRENGTHS = (0.03, 0.1, 0.3, 1.0, 3.0)
"""The strengths of regularisation that cross-validation chooses from."""
FOLDS, NEWTON_STEPS = 5, 8
INTERCEPT = 10.0
"""The prior variance of the intercept, where that of all other features together is 1."""


@dataclass(frozen=True)
class Probe:
    """Its score z minimises Σ_n |gain_n| / mean|gain| · CE(sigmoid(z_n), [gain_n < 0]) + strength · |w|² / 2.

    Without the last term, z = log(E[gain of skipping | prompt] / E[gain of thinking | prompt]). That is positive just
    where a thought does not pay on average.
    """

    kernel_NN: Tensor
    fold_N: Tensor

    @classmethod
    def of(cls, products_NN: Tensor, image_N: Tensor) -> Self:
        """From the inner products of the features. Examples that have the same image share a fold."""
        centred_NN = products_NN - products_NN.mean(0) - products_NN.mean(1, keepdim=True) + products_NN.mean()
        return cls(centred_NN / centred_NN.diag().mean().clamp(min=1e-12) + INTERCEPT, image_N % FOLDS)

    def scores(self, gain_N: Tensor, strength: float) -> Tensor:
        return self.kernel_NN @ _fit(self.kernel_NN, gain_N, strength)

    def held_out_scores(self, gain_N: Tensor, strength: float) -> Tensor:
        """Each example's score from a probe that was fitted without its fold."""
        score_N = torch.zeros_like(gain_N)
        for fold in self.fold_N.unique():
            seen_N = self.fold_N != fold
            dual = _fit(self.kernel_NN[seen_N][:, seen_N], gain_N[seen_N], strength)
            score_N[~seen_N] = self.kernel_NN[~seen_N][:, seen_N] @ dual
        return score_N

    def best_strength(self, gain_N: Tensor) -> float:
        def loss(strength: float) -> float:
            score_N = self.held_out_scores(gain_N, strength)
            return float(binary_cross_entropy_with_logits(score_N, (gain_N < 0).to(score_N), gain_N.abs()))

        return min(STRENGTHS, key=loss)


def _fit(kernel_NN: Tensor, gain_N: Tensor, strength: float) -> Tensor:
    """The coefficients a of z = K a, by Newton's method."""
    weight_N, dual_N = gain_N.abs() / gain_N.abs().mean().clamp(min=1e-12), torch.zeros_like(gain_N)
    ridge_NN = strength * torch.eye(len(gain_N), dtype=gain_N.dtype)
    for _ in range(NEWTON_STEPS):
        chance_N = (kernel_NN @ dual_N).sigmoid()
        slope_N = weight_N * (chance_N - (gain_N < 0).to(gain_N)) + strength * dual_N
        curvature_NN = (weight_N * chance_N * (1 - chance_N))[:, None] * kernel_NN + ridge_NN
        dual_N = dual_N - torch.linalg.solve(curvature_NN, slope_N)
    return dual_N
