"""What the UI says of each asset's state. Dagster's own reason is only "a new code version"."""

import re
from dataclasses import dataclass, field
from typing import Self

from ton_assets.names import is_result
from ton_pipeline.results.report.freshness import report_status
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.ledger import last_run
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.status import is_recorded, status_of

STALE_TAG = "stale"
STALE_PAGE = f"/asset-groups~tag%3A%22{STALE_TAG}%22/"
"""The graph of the assets with that tag. "Materialize unsynced" would also start the experiments that never ran."""
_ACTIVE_IN_MARKDOWN = re.compile(r"[*~<&\\@]|\]\(|(?<!\w)_|://|www\.")


@dataclass(frozen=True)
class States:
    notes: dict[str, str] = field(default_factory=dict)
    """The sentence that leads an asset's description, where it has one."""
    to_rerun: set[str] = field(default_factory=set)
    """The assets that have run and are not up to date, and all that those need."""
    no_results: set[str] = field(default_factory=set)
    """The assets that the warehouse would be made from, and that have never run."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        states, inventory = cls(), Inventory(plan)
        for node in plan.all_nodes():
            status, has_run = status_of(node, inventory.outputs), bool(last_run(plan.project, node.asset))
            if is_result(node) and not has_run:
                states.no_results.add(node.asset)
            if status.state == "fresh" and not is_recorded(node, inventory.outputs):
                states.notes[node.asset] = "Stored already: materializing it is free."
            elif status.state != "fresh" and has_run:
                states.notes[node.asset] = f"{status.state.capitalize()}: {sentence(status.reason)}"
            if node.asset in states.notes and has_run:
                needed = (each.asset for each in node.lineage() if not is_recorded(each, inventory.outputs))
                states.to_rerun.update(needed)
        for experiment in plan.reports:
            if (status := report_status(inventory, experiment)).state == "stale":
                states.notes[status.asset] = f"Stale: {sentence(status.reason)}"
            is_rerun = any(node.asset in states.to_rerun for node in plan.nodes_of(experiment))
            if status.state == "stale" or (status.state == "fresh" and is_rerun):
                states.to_rerun.add(status.asset)
        return states


def sentence(message: str) -> str:
    """The message as a description, which the graph reads as Markdown and the catalog as plain text.

    Backslashes would show in the catalog, so a message that Markdown would change becomes a code span.
    """
    text = " ".join(message.split())
    if _ACTIVE_IN_MARKDOWN.search(text):
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {text} {fence}"
    return text if text.endswith((".", "?")) else f"{text}."
