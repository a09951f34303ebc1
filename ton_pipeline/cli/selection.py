"""The assets that a command's arguments name."""

from pathlib import Path

from ton_pipeline.errors import TonError, suggest
from ton_pipeline.project import recipes
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.stages import STAGES


def experiment_name(written: str) -> str:
    """A shell completes `experiments/name.yaml` more readily than `name`."""
    return Path(written).stem if written.lower().endswith((".yaml", ".yml")) else written


def nodes_of(plan: Plan, name: str) -> list[Node]:
    if name in plan.broken:
        raise TonError(plan.broken[name])
    if name not in plan.nodes:
        if name in recipes():
            raise TonError(f"This project has no experiment `{name}`. `ton init {name}` makes one from the recipe.")
        raise TonError(
            f"There is no experiment or recipe `{name}`. {suggest(name, {*plan.nodes, *plan.broken, *recipes()})}"
        )
    return plan.nodes[name]


def select(nodes: list[Node], until: str | None, arms: list[str]) -> list[Node]:
    """The nodes of `arms`, with the shared ones that they need, up to the stage `until`."""
    known = {node.arm for node in nodes if node.arm}
    for arm in sorted(set(arms) - known):
        raise TonError(f"--arm: there is no arm `{arm}`. {suggest(arm, known)}")
    if until not in (None, "warehouse", *STAGES):
        raise TonError(f"--until: there is no stage `{until}`. {suggest(str(until), STAGES)}")
    needed = {node for node in nodes if not arms or node.arm in arms}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.parents.values())
    stages = list(STAGES)[: list(STAGES).index(str(until)) + 1] if until in STAGES else list(STAGES)
    return [node for node in nodes if node in needed and node.stage.name in stages]
