"""A measured thought, and what stopping it at each of its points would give."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    """A place where a thought can end. Its fields are the columns of the table `stops`."""

    paragraph: int
    """How many come before it. A stop at 0 is a skip."""
    tokens: int
    characters: int
    answer: str | None
    agrees: bool
    """With the answer after the whole thought."""
    correct: bool | None
    settled: bool
    """It and all later points agree."""
    loss: float
    """The accuracy that a stop here loses. With no gold, 1 for any other answer."""


@dataclass(frozen=True)
class Thought:
    example_id: str
    split: str
    fitted: bool
    completion: str
    completion_tokens: int
    reply_tokens: int
    """From the closing tag on."""
    truncated: bool
    answer: str | None
    correct: bool | None
    points: Sequence[Point]
    ids: tuple[int, ...]
    stopped_ids: tuple[int, ...] = ()
    """For some thoughts, the completion after a stop at one of the points."""

    def first_above(self, p_stops: Sequence[float], threshold: float) -> Point | None:
        return next((point for point, p_stop in zip(self.points, p_stops, strict=True) if p_stop > threshold), None)

    def first_settled(self) -> Point | None:
        return next((point for point in self.points if point.settled), None)

    def thought_tokens(self, stop: Point | None = None) -> int:
        """The output tokens before the closing tag."""
        return stop.tokens if stop else self.completion_tokens - self.reply_tokens
