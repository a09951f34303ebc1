"""The examples that a verdict leaves out, cannot check or reads in another way, and the sentences that say so."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Coverage:
    """Counts of the examples of one split, for one arm beside its baseline."""

    examples: int
    seen: int = 0
    """Those that training also saw. No other count has them."""
    no_short_answer: float = 0
    """Those with no gold, to which the baseline's whole reply has no short answer."""
    cut_unchecked: float = 0
    """Those of `no_short_answer` on which the arm skipped or stopped its thought."""
    elicited: float = 0
    baseline_elicited: float = 0
    capped: float = 0
    """Those on which the arm ran into `evaluate.max_tokens`."""
    baseline_capped: float = 0
    uncapped_accuracy: float | None = None
    """This and the next three are means over the examples on which the baseline did not run into that cap."""
    uncapped_baseline_accuracy: float | None = None
    uncapped_tokens: float | None = None
    uncapped_baseline_tokens: float | None = None

    @property
    def uncapped_difference(self) -> float | None:
        if self.uncapped_accuracy is None or self.uncapped_baseline_accuracy is None:
            return None
        return self.uncapped_accuracy - self.uncapped_baseline_accuracy

    def sentences(self, arm: str) -> list[str]:
        sentences = []
        if self.seen:
            sentences.append(f"The verdict leaves out {counted(self.seen, 'example')} that training also saw.")
        if self.no_short_answer:
            share = self.no_short_answer / (self.examples - self.seen)
            prompts = counted(round(self.no_short_answer, 1), "prompt")
            sentences.append(
                f"There is no short answer to compare on {prompts} ({share:.0%}), and "
                f"{arm} cut its thought on {_count(self.cut_unchecked)} of them."
            )
        if self.elicited or self.baseline_elicited:
            sentences.append(
                f"No rule found the answer in {_count(self.elicited)} of its replies and "
                f"{_count(self.baseline_elicited)} of the baseline's, so there the model was asked for it."
            )
        if self.capped or self.baseline_capped:
            sentences.append(
                f"The cap, `evaluate.max_tokens`, cut off {_count(self.capped)} of its replies and "
                f"{_count(self.baseline_capped)} of the baseline's.{self._without_the_capped()}"
            )
        return sentences

    def _without_the_capped(self) -> str:
        if not (self.baseline_capped and self.uncapped_tokens and self.uncapped_baseline_tokens):
            return ""
        tokens = f"writes {self.uncapped_tokens:.1f} output tokens against {self.uncapped_baseline_tokens:.1f}"
        if self.uncapped_difference is None:
            return f" Where the baseline finished, it {tokens}."
        accuracy = f"is right on {self.uncapped_accuracy:.1%} against {self.uncapped_baseline_accuracy:.1%}"
        return f" Where the baseline finished, it {accuracy}, and {tokens}."


def counted(number: float, noun: str) -> str:
    """`1 point`, `2.5 points`."""
    written = f"{round(number, 6):,g}"
    return f"{written} {noun}" if written == "1" else f"{written} {noun}s"


def _count(mean: float) -> str:
    """A mean over seeds may be a fraction, which must not be rounded to none."""
    return f"{round(mean, 1):,g}"
