"""The report's table of points on the dial, each with the command that gives its answers."""

from dataclasses import dataclass
from statistics import fmean

from ton_pipeline.runtime.store.tables import Record

SKIP_RATES = (0.25, 0.5, 0.75, 0.9)
"""The table has the threshold nearest to each. None is picked by its accuracy, which would flatter it."""


@dataclass(frozen=True)
class Point:
    name: str
    options: list[str]
    """Those of `ton predict`. The model's own choice has none."""
    skip_rate: float
    accuracy: float
    mean_tokens: float

    @property
    def command(self) -> list[str]:
        """Each point has a file of its own, since `ton predict` overwrites no answers."""
        out = "-".join(["answers", *self.options[-1:]])
        return ["predict", "exported", "table.csv", "--out", f"{out}.csv", *self.options]


def dial_points(outcomes: list[Record], dial: list[Record], default: float | None) -> list[Point]:
    """From one seed's rows of `mode_outcomes` and `dial`, with the dearest point first."""
    own = Point(
        "Its own choice",
        [],
        *(fmean(row[column] for row in outcomes) for column in ("skipped", "correct", "completion_tokens")),
    )
    nearest = [min(dial, key=lambda row: abs(row["skip_rate"] - rate))["threshold"] for rate in SKIP_RATES]
    by_skip_rate = {0.0: _forced(outcomes, "think"), 1.0: _forced(outcomes, "skip")}
    for threshold in nearest:
        point = _at(outcomes, threshold, "Threshold {}")
        by_skip_rate.setdefault(point.skip_rate, point)
    if default is not None:
        point = _at(outcomes, default, "Threshold {}, the export's default")
        by_skip_rate[point.skip_rate] = point
    return sorted([own, *by_skip_rate.values()], key=lambda point: -point.mean_tokens)


def _forced(outcomes: list[Record], mode: str) -> Point:
    accuracy, tokens = (fmean(row[f"{mode}_{column}"] for row in outcomes) for column in ("correct", "tokens"))
    return Point(f"Forced to {mode}", ["--mode", mode], float(mode == "skip"), accuracy, tokens)


def _at(outcomes: list[Record], threshold: float, name: str) -> Point:
    written = _shortest(threshold, [row["p_skip"] for row in outcomes])
    modes = ["skip" if row["p_skip"] > float(written) else "think" for row in outcomes]
    return Point(
        name.format(written),
        ["--mode", "dial", "--threshold", written],
        skip_rate=fmean(mode == "skip" for mode in modes),
        accuracy=fmean(row[f"{mode}_correct"] for row, mode in zip(outcomes, modes, strict=True)),
        mean_tokens=fmean(row[f"{mode}_tokens"] for row, mode in zip(outcomes, modes, strict=True)),
    )


def _shortest(threshold: float, p_skips: list[float]) -> str:
    """The threshold in the fewest digits that keep it well clear of every example's `p_skip`."""
    slack = min(abs(p_skip - threshold) for p_skip in p_skips) / 2
    spellings = (f"{threshold:.{digits}g}" for digits in range(2, 18))
    return next(written for written in spellings if abs(float(written) - threshold) <= slack)
