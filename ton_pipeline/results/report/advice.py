"""Whether to ship an arm, and what to do next. The report and the end of a run both say it."""

from dataclasses import dataclass

from ton_pipeline.results.report.findings import Findings

LEAST_SAVING = 0.02
"""A model that saves a smaller share of the output tokens is said to save nothing."""


@dataclass(frozen=True)
class Advice:
    headline: str
    step: str
    """What to do next, as the start of a sentence that ends in `command`."""
    command: list[str]
    """Arguments of `ton`."""


def advice(found: Findings) -> Advice:
    own, rerun = found.judged, found.command
    if found.awaited:
        return Advice("It is too early to say", f"run {' and '.join(found.awaited)}", rerun)
    if found.malformed:
        step = "train with `sft`, or for longer, and see that `evaluate.max_tokens` fits a whole reply, then"
        return Advice("Do not ship it: its replies are malformed", step, rerun)
    if found.baseline is None:
        step = "add `think` to `evaluate.modes` or name an arm in `report.baseline`, then"
        return Advice("There is nothing to compare it with", step, rerun)
    if own["verdict"] == "fail":
        step = "lower the price of thinking or train for longer, then"
        return Advice("Do not ship it: it loses too much accuracy", step, rerun)
    if own["verdict"] != "pass":
        enough = f" (about {own['n_needed']:,} would settle it)" if own["n_needed"] else ""
        return Advice("Do not ship it yet: the test cannot tell", f"add {found.split} examples{enough}, then", rerun)
    if found.saving < LEAST_SAVING:
        step = "set or raise a price of thinking, such as `grpo.think_price`, then"
        return Advice("It keeps its accuracy, but saves no tokens", step, rerun)
    headline = f"Ship it: it keeps its accuracy on {found.saving:.0%} fewer output tokens"
    return Advice(headline, "export the model", found.export_command)
