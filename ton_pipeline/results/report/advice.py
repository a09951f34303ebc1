"""Whether to ship an arm, and what to do next. The report and the end of a run both say it."""

from dataclasses import dataclass

from ton_pipeline.results.report.findings import Findings
from ton_pipeline.results.report.no_verdict import NoVerdict
from ton_pipeline.results.report.provenance import Provenance

LEAST_SAVING = 0.02
"""A model that saves a smaller share of the output tokens is said to save nothing."""
ADD_THE_CHOICE = "add `choice: {}` to the arm, which learns where to skip"
TO_THINK_MORE = {
    "grpo.token_budget": "raise `grpo.token_budget`",
    "grpo.token_price": "lower `grpo.token_price`",
    "grpo.think_price": "lower `grpo.think_price`",
    "choice.max_loss": "lower `choice.max_loss`, or add examples to fit the choice on",
}
TO_THINK_LESS = {
    "grpo.token_budget": "lower `grpo.token_budget`",
    "grpo.token_price": "raise `grpo.token_price`",
    "grpo.think_price": "raise `grpo.think_price`",
    "choice.max_loss": "raise `choice.max_loss`, or add examples to fit the choice on",
}


@dataclass(frozen=True)
class Advice:
    headline: str
    step: str
    """What to do next, as the start of a sentence that ends in `command`."""
    command: list[str]
    """Arguments of `ton`."""


def advice(found: Findings) -> Advice:
    own, made = found.judged, found.provenance
    kept = "accuracy" if found.measure == "accuracy" else "answers"
    if found.no_verdict is NoVerdict.AWAITED:
        return Advice("It is too early to say", f"run {' and '.join(found.awaited)}", found.command)
    if found.no_verdict:
        headline, step = _without_a_verdict(found)
    elif own["verdict"] == "fail":
        fault = "loses too much accuracy" if found.measure == "accuracy" else "changes too many answers"
        headline = f"Do not ship it: it {fault}"
        step = _to_keep_its_thoughts(found) if found.thoughts_fall_short else _for_objective(made, TO_THINK_MORE)
    elif own["verdict"] == "inconclusive":
        headline = "Do not ship it yet: the test cannot tell"
        enough = f" (about {own['n_needed']:,} would settle it)" if own["n_needed"] else ""
        step = f"add {found.split} examples{enough}"
    elif found.passes_by_the_cap:
        headline, step = (
            "Do not ship it yet: it passes only because the baseline is cut off",
            "raise `evaluate.max_tokens`",
        )
    elif found.cuts_unchecked:
        headline = "Do not ship it yet: it cuts thoughts where no answer can be checked"
        step = "add more prompts that have no short answer, from which it learns to keep those thoughts whole"
    elif found.saving < LEAST_SAVING:
        headline, step = f"It keeps its {kept}, but saves no tokens", _for_objective(made, TO_THINK_LESS)
    else:
        headline = f"Ship it: it keeps its {kept} on {found.saving:.0%} fewer output tokens"
        return Advice(headline, "export the model", found.export_command)
    return Advice(headline, f"{step}, then", found.command)


def _without_a_verdict(found: Findings) -> tuple[str, str]:
    """The headline and the step."""
    if found.no_verdict is NoVerdict.MALFORMED:
        step = "train with `sft`, or for longer, and see that `evaluate.max_tokens` fits a whole reply"
        return "Do not ship it: its replies are malformed", step
    if found.no_verdict is NoVerdict.NOT_HELD_OUT:
        step = "give it a test split of examples that training does not have, and list that in `evaluate.splits`"
        return "It has not been tested on new examples", step
    if found.no_verdict is NoVerdict.BASELINE_MALFORMED:
        step = "see that `evaluate.max_tokens` fits the baseline's whole reply, and that it is trained for long enough"
        return "Do not ship it yet: the baseline's replies are malformed", step
    if found.no_verdict is NoVerdict.BASELINE_NOT_EVALUATED:
        step = f"list `auto` in the baseline's `evaluate.modes`, and `{found.split}` in its `evaluate.splits`"
    elif found.no_verdict is NoVerdict.NO_ANSWERS:
        step = f"add {found.split} examples that have a gold or a short answer"
    elif found.provenance.learned_to_skip:
        step = "leave `report.baseline` out, or name another arm there"
    else:
        step = ADD_THE_CHOICE
    return "There is nothing to compare it with", step


def _for_objective(made: Provenance, steps: dict[str, str]) -> str:
    return next((steps[key] for key in made.objective), ADD_THE_CHOICE)


def _to_keep_its_thoughts(found: Findings) -> str:
    """For an arm whose training made its thoughts worse than the baseline's."""
    made = found.provenance
    if made.is_trained and not found.provenances[found.judged["baseline_arm"]].is_trained:
        return "set `sft: null`, `grpo: null` and `choice: {}`, which leaves the model's thoughts as they are"
    if "skip_sft" in made.stages:
        return "raise `skip_sft.beta` or lower `skip_sft.learning_rate`, so that its thoughts change less"
    if made.dropout == 1:
        return "lower `corpus.dropout`, so that it trains on some thoughts"
    if made.dropout:
        return (
            "give the arm `choice: {}` and `skip_sft: {}`, so that it trains on every thought before it learns to skip"
        )
    return "give the arm the baseline's model and training"
