"""The plain lines that end a run: the result against its baseline, the verdict, and the next command."""

import os
import shlex
from pathlib import Path

from ton_pipeline.results.report.advice import advice
from ton_pipeline.results.report.coverage import counted
from ton_pipeline.results.report.findings import Findings, findings
from ton_pipeline.results.report.provenance import kept_steps
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.store.tables import Record

FORCED = {"think": " forced to think", "skip": " forced to skip", "direct": " asked directly"}
VERDICTS = {
    "pass": "The interval rules out",
    "fail": "The whole interval is worse than",
    "inconclusive": "The interval neither shows nor rules out",
}


def summary(inventory: Inventory, experiment: str) -> list[str]:
    found = findings(inventory, experiment)
    own, baseline = found.judged, found.baseline
    lines = [f"{experiment}, on {own['n']} {found.split} examples:", _result(found), *_budgets(inventory, found)]
    if own["seeds"] == 1:
        lines += [f"  {line}" for line in kept_steps(found.provenance.stages)]
    step = advice(found)
    last = f"Next, {step.step}: {_command(inventory.plan, *step.command)}"
    if baseline is None:
        return [*lines, found.why_no_verdict, last]
    return [
        *lines,
        f"  The baseline, {baseline['arm']} ({found.baseline_description}), {_figures(found, baseline)}.",
        f"That is {abs(found.saving):.0%} {'fewer' if found.saving >= 0 else 'more'} output tokens, and a difference "
        f"in {found.measure} of {100 * own['difference']:+z.1f} points "
        f"(95% interval {100 * own['difference_low']:+z.1f} to {100 * own['difference_high']:+z.1f}).",
        *found.caveats,
        f"Verdict: {own['verdict']}. {VERDICTS[own['verdict']]} a loss of {counted(100 * own['margin'], 'point')}.",
        f"{step.headline}.",
        last,
    ]


def _result(found: Findings) -> str:
    own = found.judged
    skips = f", and skips the thought on {own['skip_rate']:.0%}" if own["mode"] == "auto" else ""
    stops = f" It ends the thought early on {own['stop_rate']:.0%}." if own["stop_rate"] else ""
    return f"  {own['arm']}{FORCED.get(own['mode'], '')} {_figures(found, own)}{skips}.{stops}"


def _figures(found: Findings, result: Record) -> str:
    tokens = f"{result['mean_tokens']:.1f} output tokens"
    is_marked = result["golds"] or (result["agreement"] is not None and not result["is_baseline"])
    return f"{found.standing(result)} with {tokens}" if is_marked else f"writes {tokens}"


def _budgets(inventory: Inventory, found: Findings) -> list[str]:
    """For an arm with a token budget, the price that each seed found for it."""
    if not (budget := found.provenance.objective.get("grpo.token_budget")):
        return []
    return [
        f"  Its budget of {budget:g} tokens set the price of a token to {choice.metrics['token_price']:.2g} "
        f"(seed {node.seed})."
        for node in inventory.plan.nodes_of(found.experiment)
        if node.arm == found.arm and node.stage.name == "choice" and (choice := inventory.outputs.find(node))
    ]


def _command(plan: Plan, *words: str) -> str:
    """As the user would type it here. `uv run` sets UV, and leaves `ton` off the shell's path."""
    root = plan.project.root
    elsewhere = [] if root.resolve() == Path.cwd().resolve() else ["--project", str(root)]
    return shlex.join([*(["uv", "run"] if "UV" in os.environ else []), "ton", *words, *elsewhere])
