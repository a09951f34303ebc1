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
    def of(cls, features_LND: Tensor, subject_N: Tensor) -> Self:
        """Each feature is standardised. Examples with the same subject, such as an image, share a fold."""
        products_NN = torch.zeros(len(subject_N), len(subject_N), dtype=torch.float64)
        for features_ND in features_LND:
            centred_ND = features_ND.double() - features_ND.double().mean(0)
            variance_D = centred_ND.square().mean(0)
            products_NN += (centred_ND / (variance_D + 0.01 * variance_D.mean() + 1e-20) @ centred_ND.T).cpu()
        return cls(products_NN / products_NN.diag().mean().clamp(min=1e-12) + INTERCEPT, subject_N % FOLDS)

    @property
    def folds(self) -> list[Tensor]:
        """For each fold of cross-validation, which examples are seen."""
        return [self.fold_N != fold for fold in self.fold_N.unique()]

    def scores(self, gain_N: Tensor, strength: float, seen_N: Tensor | None = None) -> Tensor:
        """Of all examples, from a probe that is fitted to the seen ones."""
        seen = slice(None) if seen_N is None else seen_N
        return self.kernel_NN[:, seen] @ _fit(self.kernel_NN[seen][:, seen], gain_N[seen], strength)

    def best_strength(self, gain_N: Tensor) -> float:
        def loss(strength: float) -> float:
            score_N = torch.zeros_like(gain_N)
            for seen_N in self.folds:
                score_N[~seen_N] = self.scores(gain_N, strength, seen_N)[~seen_N]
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
