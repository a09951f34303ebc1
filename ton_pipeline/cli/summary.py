"""The plain lines that end a run: the result against its baseline, the verdict, and the next command."""

import os
import shlex
from pathlib import Path

from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Plan
from ton_pipeline.report.findings import Findings, findings
from ton_pipeline.store.tables import Record

FORCED = {"think": " forced to think", "skip": " forced to skip", "direct": " asked directly"}


def summary(plan: Plan, experiment: str) -> list[str]:
    found = findings(plan.project, experiment)
    own, baseline = found.judged, found.baseline
    lines = [f"{experiment}, on {own['n']} {found.split} examples:", _result(own), *_budgets(plan, found)]
    if baseline is None:
        return [
            *lines,
            "There is no verdict, because there is no baseline.",
            f"Next, add `think` to `evaluate.modes` or name an arm in `report.baseline`, then: {_run(plan, found)}",
        ]
    saved = 1 - own["mean_tokens"] / baseline["mean_tokens"]
    return [
        *lines,
        _result(baseline, "The baseline, ", ","),
        f"That is {abs(saved):.0%} {'fewer' if saved >= 0 else 'more'} output tokens, and a difference in accuracy of "
        f"{100 * own['difference']:+.1f} points "
        f"(95% interval {100 * own['difference_low']:+.1f} to {100 * own['difference_high']:+.1f}).",
        *_verdict(plan, found),
    ]


def _result(way: Record, before: str = "", after: str = "") -> str:
    skips = f", and skips the thought on {way['skip_rate']:.0%}" if way["mode"] == "auto" else ""
    return (
        f"  {before}{way['arm']}{FORCED.get(way['mode'], '')}{after} is right on {way['accuracy']:.1%} "
        f"with {way['mean_tokens']:.1f} output tokens{skips}."
    )


def _budgets(plan: Plan, found: Findings) -> list[str]:
    outputs, lines = Outputs(plan.project), []
    for node in plan.all_nodes():
        own = (node.experiment, node.arm, node.stage) == (found.experiment, found.arm, "choice")
        if own and (budget := node.params["grpo"]["token_budget"]) and (artifact := outputs.find(node)):
            price = artifact.figures["token_price"]
            lines.append(
                f"  Its budget of {budget:g} tokens set the price of a token to {price:.2g} (seed {node.seed})."
            )
    return lines


def _verdict(plan: Plan, found: Findings) -> list[str]:
    own = found.judged
    loss = f"a loss of {100 * own['margin']:g} points"
    if own["verdict"] == "pass":
        export = _command(plan, "export", found.experiment, "exported", "--arm", found.arm)
        return [f"Verdict: pass. The interval rules out {loss}.", f"Next, export the model: {export}"]
    if own["verdict"] == "fail":
        return [
            f"Verdict: fail. The whole interval is worse than {loss}.",
            f"Next, lower the price of thinking or train for longer, then: {_run(plan, found)}",
        ]
    enough = f" (about {own['n_needed']:,} would settle it)" if own["n_needed"] else ""
    return [
        f"Verdict: inconclusive. The interval neither shows nor rules out {loss}.",
        f"Next, add {found.split} examples{enough}, then: {_run(plan, found)}",
    ]


def _run(plan: Plan, found: Findings) -> str:
    """An experiment that is one of a file's `parts` runs under the file's name."""
    file = next(name for name, nodes in plan.nodes.items() if any(n.experiment == found.experiment for n in nodes))
    return _command(plan, "run", file)


def _command(plan: Plan, *words: str) -> str:
    """As the user would type it here. `uv run` sets UV, and leaves `ton` off the shell's path."""
    root = plan.project.root
    elsewhere = [] if root.resolve() == Path.cwd().resolve() else ["--project", str(root)]
    return shlex.join([*(["uv", "run"] if "UV" in os.environ else []), "ton", *words, *elsewhere])
