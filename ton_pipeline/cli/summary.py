"""The plain lines that end a run: the result against its baseline, the verdict, and the next command."""

import os
import shlex
from pathlib import Path

from ton_pipeline.results.report.advice import advice
from ton_pipeline.results.report.findings import Findings, findings
from ton_pipeline.results.report.provenance import kept_steps, provenance_of
from ton_pipeline.results.warehouse.query import rows_of
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.params import THINK_BLOCK
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.choice import ChoiceParams

FORCED = {"think": " forced to think", "skip": " forced to skip", "direct": " asked directly"}
VERDICTS = {
    "pass": "The interval rules out",
    "fail": "The whole interval is worse than",
    "inconclusive": "The interval neither shows nor rules out",
}


def summary(inventory: Inventory, experiment: str) -> list[str]:
    plan, found = inventory.plan, findings(inventory, experiment)
    own, baseline = found.judged, found.baseline
    lines = [f"{experiment}, on {own['n']} {found.split} examples:", _result(own), *_budgets(inventory, found)]
    lines += [f"  {line}" for line in kept_steps(provenance_of(inventory, found).stages)] * (own["seeds"] == 1)
    lines += _as_it_was(inventory, found)
    step = advice(found)
    last = f"Next, {step.step}: {_command(plan, *step.command)}"
    if baseline is None:
        return [*lines, found.no_verdict, last]
    return [
        *lines,
        _result(baseline, "The baseline, ", ","),
        f"That is {abs(found.saving):.0%} {'fewer' if found.saving >= 0 else 'more'} output tokens, and a difference "
        f"in accuracy of {100 * own['difference']:+.1f} points "
        f"(95% interval {100 * own['difference_low']:+.1f} to {100 * own['difference_high']:+.1f}).",
        f"Verdict: {own['verdict']}. {VERDICTS[own['verdict']]} a loss of {100 * own['margin']:g} points.",
        last,
    ]


def _result(way: Record, before: str = "", after: str = "") -> str:
    skips = f", and skips the thought on {way['skip_rate']:.0%}" if way["mode"] == "auto" else ""
    return (
        f"  {before}{way['arm']}{FORCED.get(way['mode'], '')}{after} is right on {way['accuracy']:.1%} "
        f"with {way['mean_tokens']:.1f} output tokens{skips}."
    )


def _as_it_was(inventory: Inventory, found: Findings) -> list[str]:
    """A model that already thinks is what its user would otherwise serve."""
    if not any(THINK_BLOCK in each.metrics for each in provenance_of(inventory, found).stages.values()):
        return []
    way = {"experiment": found.experiment, "arm": found.arm, "split": found.split, "checkpoint": "base", "mode": "auto"}
    rows = rows_of(inventory.plan.project, "skip_stats", way)[: found.judged["checkpoint"] != "base"]
    return [
        f"  Before training it was right on {row['accuracy']:.1%} with {row['mean_tokens']:.1f} output tokens."
        for row in rows
    ]


def _budgets(inventory: Inventory, found: Findings) -> list[str]:
    outputs, lines = inventory.outputs, []
    for node in inventory.plan.all_nodes():
        own = (node.experiment, node.arm) == (found.experiment, found.arm)
        budget = node.params.grpo.token_budget if isinstance(node.params, ChoiceParams) else None
        if own and budget and (artifact := outputs.find(node)):
            price = artifact.metrics["token_price"]
            lines.append(
                f"  Its budget of {budget:g} tokens set the price of a token to {price:.2g} (seed {node.seed})."
            )
    return lines


def _command(plan: Plan, *words: str) -> str:
    """As the user would type it here. `uv run` sets UV, and leaves `ton` off the shell's path."""
    root = plan.project.root
    elsewhere = [] if root.resolve() == Path.cwd().resolve() else ["--project", str(root)]
    return shlex.join([*(["uv", "run"] if "UV" in os.environ else []), "ton", *words, *elsewhere])
