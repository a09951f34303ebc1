"""What a trial's answers, forced to think and forced to skip, say about the full run."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from statistics import fmean

from ton_pipeline.example import Example
from ton_pipeline.runtime.store.tables import Record

LEAST_FORMAT_RATE = 0.8
"""Below this in either mode, the accuracies show which format the model knows, not what a thought is worth."""
LEAST_ACCURACY = 0.2
"""Below this in both modes, the model shows nothing about the task."""
MOST_VALUES = 8
"""A column with more values is not broken down."""


@dataclass(frozen=True)
class Pair:
    """A held-out example, with its row of the table `predictions` in each forced mode."""

    example: Example
    think: Record
    skip: Record


@dataclass(frozen=True)
class Lengths:
    """Mean tokens of a prompt, and of a completion in each mode."""

    prompt: float
    think: float
    skip: float

    def saving(self, skip_rate: float) -> str:
        """What skipping that share of the examples saves, against always thinking."""
        saved = skip_rate * max(0, self.think - self.skip)
        return (
            f"{saved / self.think:.0%} of the output tokens and {saved / (self.prompt + self.think):.0%} of all tokens"
        )


class Finding(Enum):
    HELPS = "Thinking helps this model here, so it has a choice to learn."
    NEVER_THINK = "Never thinking is enough, because thinking gains less than the margin."
    MALFORMED = (
        "The probe cannot tell whether thinking helps, because too many completions are malformed. A few steps seldom "
        "teach a model the format. If its thoughts are cut off, raise `evaluate.max_tokens`."
    )
    TOO_WEAK = "The probe cannot tell whether thinking helps, because the model is still seldom right either way."
    UNDERTRAINED = (
        "The probe cannot tell whether thinking will help. It shows no gain after a few steps, but the whole of SFT "
        "may teach the model the examples that it gets wrong."
    )
    TOO_FEW = "The probe cannot tell whether thinking helps, because the interval is too wide. Raise `--examples`."


def mean(rows: list[Record], column: str) -> float:
    return fmean(row[column] for row in rows)


def finding_of(pairs: list[Pair], gain_interval: tuple[float, float], margin: float, *, has_sft: bool) -> Finding:
    """`gain_interval` is the 95% interval of the accuracy that thinking adds."""
    think, skip = [pair.think for pair in pairs], [pair.skip for pair in pairs]
    low, high = gain_interval
    if min(mean(think, "format_ok"), mean(skip, "format_ok")) < LEAST_FORMAT_RATE:
        return Finding.MALFORMED
    if low > 0:
        return Finding.HELPS
    if max(mean(think, "correct"), mean(skip, "correct")) < LEAST_ACCURACY:
        return Finding.TOO_WEAK
    if has_sft and mean(skip, "correct") < 1 - margin:
        return Finding.UNDERTRAINED
    return Finding.NEVER_THINK if high < margin else Finding.TOO_FEW


def savings(pairs: list[Pair], finding: Finding, taught: Lengths | None) -> list[str]:
    """Sentences on the tokens to be saved. `taught` is of the completions that SFT teaches, in an arm that has it."""
    if not taught and finding is Finding.MALFORMED:
        return ["For the same reason it cannot tell how many tokens a skip saves."]
    think, skip = [pair.think for pair in pairs], [pair.skip for pair in pairs]
    measured = Lengths(mean(think, "prompt_tokens"), mean(think, "completion_tokens"), mean(skip, "completion_tokens"))
    lengths = taught or measured
    lines = [f"SFT teaches {taught.think:.0f} tokens with a thought, and {taught.skip:.0f} without."] if taught else []
    lines.append(f"Never thinking saves {lengths.saving(1)}, which is the most that can be saved.")
    if finding is Finding.HELPS:
        right_without = mean(skip, "correct")
        not_helped = fmean(pair.skip["correct"] or not pair.think["correct"] for pair in pairs)
        lines.append(f"Skipping the {right_without:.0%} that need no thought saves {lengths.saving(right_without)}.")
        lines.append(f"Thinking only where it helped saves {lengths.saving(not_helped)}.")
    return lines


def slices(pairs: list[Pair]) -> dict[tuple[str, str], list[Pair]]:
    """The pairs for each column and value, of the columns that have a few recurring values."""
    columns: dict[str, dict[str, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    for pair in pairs:
        for name, value in {"kind": pair.example.kind, **pair.example.columns}.items():
            columns[name]["" if value is None else str(value)].append(pair)
    most_values = min(MOST_VALUES, len(pairs) / 2)
    return {
        (name, value): by_value[value]
        for name, by_value in columns.items()
        if 1 < len(by_value) <= most_values
        for value in sorted(by_value)
    }
