"""The keys under `scoring`."""

from ton_pipeline.answers.points import TOLERANCE
from ton_pipeline.runtime.experiment.section import Positive, Section


class Scoring(Section):
    tolerance: Positive = TOLERANCE
    """How far a point or click may lie from the answer, with the image's sides as 1."""


class ScoresKeys(Section):
    scoring: Scoring = Scoring()
