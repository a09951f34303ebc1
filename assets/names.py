"""What Dagster calls a plan's assets, groups and steps."""

import re

import dagster as dg

from ton_pipeline.hashing import digest
from ton_pipeline.runtime.plan import Node, Plan

WAREHOUSE = dg.AssetKey("warehouse")


def asset_key(node: Node) -> dg.AssetKey:
    return dg.AssetKey(node.asset.split("/"))


def is_result(node: Node) -> bool:
    """Whether the warehouse and the report are drawn as made from it."""
    return node.stage.name in ("scores", "alternatives")


def report_key(experiment: str) -> dg.AssetKey:
    return dg.AssetKey([experiment, "report"])


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def step_names(plan: Plan) -> dict[str, str]:
    """The step of each asset of the plan."""
    return identifiers([*(node.asset for node in plan.all_nodes()), *(f"{name}/report" for name in plan.reports)])


def identifiers(assets: list[str]) -> dict[str, str]:
    """`exp/ton-20/seed-1/sft` becomes `exp__ton_20__seed_1__sft`. Only names that would clash get a hash."""
    names = {asset: identifier(asset.replace("/", "__")) for asset in assets}
    first = {name: asset for asset, name in reversed(names.items())}
    return {asset: name if first[name] == asset else f"{name}_{digest(asset)[:8]}" for asset, name in names.items()}
