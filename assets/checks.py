"""Asset checks. They display quality, and never gate it: Dagster skips a failed check on the next run."""

import math
from collections.abc import Callable
from typing import Any

import dagster as dg

from ton_pipeline.pipeline.plan import Node
from ton_pipeline.store.artifacts import Artifact

Verdict = tuple[bool, dict[str, Any]]
WELL_FORMED = 0.9


def train_test_overlap(artifact: Artifact) -> Verdict:
    """No held-out image is also a training image."""
    overlap = artifact.figures["overlap"]
    return not any(overlap.values()), {f"also in {split}": count for split, count in overlap.items()}


def realised_dropout(artifact: Artifact) -> Verdict:
    """The share of skips is within three standard errors of `corpus.dropout`."""
    asked, figures = artifact.manifest["parameters"]["corpus"]["dropout"], artifact.figures
    margin = 3 * math.sqrt(asked * (1 - asked) / figures["examples"])
    return abs(figures["skip_rate"] - asked) <= margin, {"asked": asked, "realised": figures["skip_rate"]}


def format_rate(artifact: Artifact) -> Verdict:
    """At least 90% of the completions are well-formed."""
    rate = artifact.figures["format_rate"]
    return rate >= WELL_FORMED, {"format_rate": rate}


CHECKS: dict[str, Callable[[Artifact], Verdict]] = {
    "dataset": train_test_overlap,
    "corpus": realised_dropout,
    "sft": format_rate,
    "grpo": format_rate,
    "scores": format_rate,
}


def specs(node: Node, key: dg.AssetKey) -> list[dg.AssetCheckSpec]:
    check = CHECKS.get(node.stage)
    return [dg.AssetCheckSpec(check.__name__, asset=key, description=check.__doc__)] if check else []


def results(node: Node, artifact: Artifact) -> list[dg.AssetCheckResult]:
    if (check := CHECKS.get(node.stage)) is None:
        return []
    passed, metadata = check(artifact)
    severity = dg.AssetCheckSeverity.WARN
    return [dg.AssetCheckResult(passed=passed, check_name=check.__name__, metadata=metadata, severity=severity)]
