"""A linear probe that tells the settled points from all other positions, by the last MLP's input x.

Its weights w minimise

      Σ over points    weight · CE(sigmoid(w·x), [settled])
    + Σ over the rest  max(0, w·x - SHUT)² / 2
    + strength · H · Σ_j var(x_j) w_j² / 2

Each step of Newton's method reads the activations from disk again. Shapes: T positions, H the hidden size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ton_pipeline.choosing.stop_states import UNSEEN, StateFiles
from ton_pipeline.models.last_layer import LastLayer

SHUT = -4.0
"""The score that a position other than a point should stay below."""
STRENGTHS = (1.0, 0.1, 0.01, 0.001)
"""The strengths of regularisation that cross-validation chooses from."""
FOLDS, NEWTON_STEPS, CONVERGED = 5, 30, 1e-3
STEP_SIZES = (1, 0.5, 0.25, 0.1, 0.03, 0.01)


@dataclass(frozen=True)
class StopProbe:
    """An MLP has no bias, so `one_H` stands in for it: its product with x is near 1. A score is w·x / one·x."""

    weights_H: Tensor
    one_H: Tensor
    strength: float
    scores: list[float]
    """Of all points in order, each by a probe that was fitted without its thought."""
    highest_other: float
    """The highest such score of any other position."""


class _Rows(NamedTuple):
    x_TH: Tensor
    weight_T: Tensor
    settled_T: Tensor
    fold_T: Tensor

    def losses(self, score_TK: Tensor) -> Tensor:
        """[T, K], for K sets of scores."""
        weight_T1, against_TK = self.weight_T[:, None], torch.where(self.settled_T[:, None], -score_TK, score_TK)
        return torch.where(weight_T1 > 0, weight_T1 * softplus(against_TK), (score_TK - SHUT).relu().square() / 2)

    def slopes_and_curvatures(self, score_T: Tensor) -> tuple[Tensor, Tensor]:
        is_point_T, chance_T = self.weight_T > 0, score_T.sigmoid()
        slope_T = torch.where(is_point_T, self.weight_T * (chance_T - self.settled_T.double()), (score_T - SHUT).relu())
        return slope_T, torch.where(is_point_T, self.weight_T * chance_T * (1 - chance_T), (score_T > SHUT).double())


@torch.no_grad()
def fit_probe(files: StateFiles, last: LastLayer, progress: Callable[[str, int, int], None]) -> StopProbe:
    fitter = _Fitter(files, last)
    weights_H, candidates = SHUT * fitter.one_H, []
    for strength in STRENGTHS:
        weights_H = fitter.fit(weights_H, strength, UNSEEN)
        by_fold = [fitter.fit(weights_H, strength, fold) for fold in range(FOLDS)]
        candidates.append(fitter.validated(torch.stack([*by_fold, weights_H]), strength))
        progress("probes", len(candidates), len(STRENGTHS))
    return min(candidates, key=lambda candidate: candidate[0])[1]


class _Fitter:
    def __init__(self, files: StateFiles, last: LastLayer) -> None:
        self._files, self._last = files, last
        count, sum_H, moment_HH = 0, torch.zeros(()), torch.zeros(())
        for rows in self._rows(UNSEEN):
            count += len(rows.x_TH)
            sum_H, moment_HH = sum_H + rows.x_TH.sum(0), moment_HH + rows.x_TH.T @ rows.x_TH
        mean_H, square_H = sum_H / count, moment_HH.diag() / count
        variance_H = square_H - mean_H.square()
        self._variance_H = variance_H + 0.01 * variance_H.mean() + 1e-6 * square_H.mean()
        self.one_H: Tensor = torch.linalg.solve(moment_HH / count + 0.01 * self._variance_H.diag(), mean_H)

    def fit(self, weights_H: Tensor, strength: float, left_out: int) -> Tensor:
        """Newton's method from these weights, with the best of a few step sizes."""
        ridge_H, sizes_K1 = strength * len(weights_H) * self._variance_H, weights_H.new_tensor(STEP_SIZES)[:, None]
        for _ in range(NEWTON_STEPS):
            gradient_H, hessian_HH = ridge_H * weights_H, ridge_H.diag()
            for rows in self._rows(left_out):
                slope_T, curvature_T = rows.slopes_and_curvatures(rows.x_TH @ weights_H)
                active_T = curvature_T > 0
                gradient_H += slope_T @ rows.x_TH
                hessian_HH.addmm_(rows.x_TH[active_T].T * curvature_T[active_T], rows.x_TH[active_T])
            step_H = torch.linalg.solve(hessian_HH, gradient_H)
            if step_H @ gradient_H < CONVERGED:
                break
            tried_KH = weights_H - sizes_K1 * step_H
            loss_K = tried_KH.square() @ ridge_H / 2
            for rows in self._rows(left_out):
                loss_K += rows.losses(rows.x_TH @ tried_KH.T).sum(0)
            weights_H = tried_KH[loss_K.argmin()]
        return weights_H

    def validated(self, weights_FH: Tensor, strength: float) -> tuple[float, StopProbe]:
        """The cross-validated loss, and the probe. The last weights saw every fold, and score the unseen thoughts."""
        loss, scores, highest = 0.0, [], SHUT
        for rows in self._rows(None):
            own_T1 = (rows.x_TH @ weights_FH.T).gather(1, rows.fold_T[:, None] % len(weights_FH))
            loss += float(rows.losses(own_T1)[rows.fold_T != UNSEEN].sum())
            score_T = own_T1[:, 0] / (rows.x_TH @ self.one_H).clamp(min=0.1)
            scores += score_T[rows.weight_T > 0].tolist()
            highest = max([highest, *score_T[rows.weight_T == 0].tolist()])
        return loss, StopProbe(weights_FH[-1], self.one_H, strength, scores, highest)

    def _rows(self, left_out: int | None) -> Iterator[_Rows]:
        """The fitted positions but those of one fold. With None, all that are stored."""
        for hidden_TH, fold_T, weight_T, settled_T in self._files:
            kept_T = slice(None) if left_out is None else (fold_T != left_out) & (fold_T != UNSEEN)
            x_TH = self._last.before(hidden_TH[kept_T]).double()
            yield _Rows(x_TH, weight_T[kept_T].double(), settled_T[kept_T], fold_T[kept_T])
