"""The reasons for which an arm may have no verdict."""

from enum import Enum


class NoVerdict(Enum):
    """Each value ends the sentence "There is no verdict, because", once `Findings` has filled in its fields."""

    AWAITED = "there are no results of {awaited} yet"
    MALFORMED = (
        "only {format_rate:.0%} of its replies are a think block and then an answer. The lengths of such replies say "
        "nothing about skipping"
    )
    NO_BASELINE = "there is no baseline: `report.baseline` is false, or would be this same model"
    IS_BASELINE = "this arm is the baseline"
    NOT_HELD_OUT = "it was evaluated only on {split} examples which it was fitted on"
    BASELINE_NOT_EVALUATED = (
        "the baseline, {baseline_arm}, was not evaluated in the mode `auto` on the {split} examples"
    )
    BASELINE_MALFORMED = "most of the baseline's replies are malformed or cut off, and anything would beat those"
    NO_ANSWERS = "no example has a gold, and the baseline gave no short answer to agree with"
