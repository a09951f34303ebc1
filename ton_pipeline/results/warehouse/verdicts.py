"""The non-inferiority test: whether one model is as accurate as another, within a margin."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
POWER = (1.96 + 0.84) / 1.96
"""How much narrower than the distance to the margin an interval must be, to clear it four times in five."""


def judged_mode(modes: Collection[str]) -> str | None:
    """Of the modes that an arm was evaluated in, the one that its verdict is about."""
    return "auto" if "auto" in modes else min(modes, default=None)


def verdicts(
    hits_KI: NDArray[np.float64], asked_I: NDArray[np.float64], margin: float, pairs: Iterable[tuple[int, int]]
) -> Iterator[dict[str, Any]]:
    """A verdict for each pair of K models, from their right answers in I groups, by a paired bootstrap of the groups.

    Two pseudo-observations are added, one in favour of each side. Without them a small sample on which the two happen
    to agree would give an interval of no width, and pass any margin.
    """
    rng, groups, n = np.random.default_rng(0), len(asked_I), asked_I.sum()
    hits_RK, tilt_R = np.empty((RESAMPLES, len(hits_KI))), np.empty(RESAMPLES)
    for draw in range(RESAMPLES):
        counts = np.bincount(rng.integers(groups + 2, size=groups + 2), minlength=groups + 2)
        won, lost = counts[groups:] * n / groups
        total = counts[:groups] @ asked_I + won + lost
        hits_RK[draw], tilt_R[draw] = hits_KI @ counts[:groups] / total, (won - lost) / total
    accuracy_K = hits_KI.sum(1) / n
    for own, baseline in pairs:
        difference = float(accuracy_K[own] - accuracy_K[baseline])
        low, high = map(float, np.quantile(hits_RK[:, own] - hits_RK[:, baseline] + tilt_R, [0.025, 0.975]))
        low, high = min(low, difference), max(high, difference)
        verdict = "pass" if low > -margin else "fail" if high < -margin else "inconclusive"
        needed, distance = None, abs(difference + margin)
        if verdict == "inconclusive" and distance > 1e-4:
            reach = difference - low if difference > -margin else high - difference
            needed = math.ceil(n * (POWER * reach / distance) ** 2)
        yield {
            "n": round(n),
            "accuracy": float(accuracy_K[own]),
            "baseline_accuracy": float(accuracy_K[baseline]),
            "difference": difference,
            "difference_low": low,
            "difference_high": high,
            "margin": margin,
            "verdict": verdict,
            "n_needed": needed,
        }
