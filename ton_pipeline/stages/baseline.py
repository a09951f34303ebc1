"""The baseline of the verdict: the model that the user would otherwise serve.

If `model` already thinks, that is `model` untouched. Otherwise it is the judged arm trained on all its thoughts.
"""

import itertools
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ton_pipeline.errors import TonError
from ton_pipeline.models.defaults import pin_defaults, with_defaults
from ton_pipeline.models.thinking import already_thinks, pin_thinking
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.loading import Experiment, load_experiments
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.planner import plan_project

Arm = Any
"""An arm's settings. Their class is put together at run time, from the keys of every stage."""

NO_SKIPPING = {
    "corpus.dropout": 0.0,
    "corpus.adaptive": False,
    "skip_sft": None,
    "grpo.think_price": None,
    "grpo.token_price": None,
    "grpo.token_budget": None,
    "grpo.skip_bonus": 0.0,
    "grpo.skip_reward": 0.0,
    "choice": None,
}


def with_baseline(project: Project, experiment: Experiment) -> Experiment:
    """The experiment with `report.baseline` as an arm's name or as false. That arm is added if the file lacks it.

    A model that has not been looked at yet is planned as one that does not think. `with_pinned_baseline` looks.
    """
    arms = {name: with_defaults(project, arm) for name, arm in experiment.arms.items()}
    experiment = replace(experiment, arms=arms, shared=with_defaults(project, experiment.shared))
    named = experiment.report.baseline
    judged: Arm = arms[str(experiment.report.arm)]
    if named is False:
        return experiment
    if named is not None:
        is_itself = _is_same_model(arms[named], judged) and _shares_weights(arms[named], judged)
        return _judged_against(experiment, False) if is_itself else experiment

    thinks = already_thinks(project, judged)
    baseline = _original(judged) if thinks else _always_think(judged)
    if _is_same_model(baseline, judged):
        return _judged_against(experiment, False)
    for name, arm in arms.items():
        if _is_same_model(arm, baseline) and _is_comparable(arm, judged) and (not thinks or _draws_alike(arm, judged)):
            return _judged_against(experiment, name)
    name = _free_name("original" if thinks else "always-think", arms)
    return _judged_against(replace(experiment, arms={**arms, name: baseline}), name)


def pin_models(plan: Plan, file: Path) -> None:
    """Looks at the models of this file's arms. The first call for a model may use the network and load transformers."""
    project = plan.project
    used = {node.experiment for node in plan.all_nodes() if node.uses_model}
    for experiment in load_experiments(project, file, plan.stages):
        for arm in experiment.arms.values() if experiment.name in used else ():
            pin_thinking(project, arm)
            pin_defaults(project, arm)


def with_pinned_baseline(plan: Plan, file: str) -> Plan:
    """The plan made again, once this file's models have been looked at. It comes before every launch."""
    pin_models(plan, plan.project.experiments()[file])
    return plan_project(plan.project, plan.stages)


def refuse_a_wrong_baseline(plan: Plan, experiment: str) -> None:
    """For a run whose assets were selected from a plan that may have been made before the model was looked at."""
    file = plan.project.experiments()[str(plan.file_of(experiment))]
    pin_models(plan, file)
    right = plan_project(plan.project, plan.stages, {file.stem: file})
    if _versions(right, experiment) not in ({}, _versions(plan, experiment)):
        raise TonError(
            f"This run of `{experiment}` was planned before its model's chat template and processor were read, and "
            "they change its assets. Nothing was trained. Materialize it again once the definitions have been reloaded."
        )


def _versions(plan: Plan, experiment: str) -> dict[str, str]:
    return {node.asset: node.code_version for node in plan.all_nodes() if node.experiment == experiment}


def _original(judged: Arm) -> Arm:
    """It keeps the judged arm's seeds, so that a model which is sampled gets the same draws in both."""
    return _evaluated_at(edited(judged, NO_SKIPPING | {"sft": None, "grpo": None}), "base")


def _always_think(judged: Arm) -> Arm:
    """It is trained as far as the judged checkpoint is, and no further."""
    last = judged.checkpoints()[-1]
    if last == "grpo":
        return _evaluated_at(edited(judged, NO_SKIPPING), "grpo")
    if last != "base" and judged.sft:
        return _evaluated_at(edited(judged, NO_SKIPPING | {"grpo": None}), "sft")
    return edited(_original(judged), {"seeds": judged.seeds[:1]})  # it is greedy, so another seed would repeat it


def _evaluated_at(arm: Arm, checkpoint: str) -> Arm:
    return edited(arm, {"evaluate.checkpoints": [checkpoint], "evaluate.modes": ["auto"], "evaluate.direct": False})


def _is_same_model(one: Arm, other: Arm) -> bool:
    """Their last evaluated checkpoints are made and prompted alike, but for the seed."""
    return _recipe(one) == _recipe(other)


def _recipe(arm: Arm) -> dict[str, Any]:
    """The keys that an arm's last evaluated checkpoint depends on."""
    last = arm.checkpoints()[-1]
    keys = ["model", "revision", "precision", "image", "prompt"]
    if last != "base":
        keys += ["tuning", "validation", "sft"]
    if last != "base" and arm.sft:
        keys += ["thoughts", "corpus"]
    if last != "base" and arm.thoughts_first:
        keys += ["skip_sft"]
    if last in ("grpo", "choice"):
        keys += ["grpo", "choice"]
    return {key: value for key, value in arm if key in keys and value is not None}


def _shares_weights(one: Arm, other: Arm) -> bool:
    """Of two arms that are the same model but for the seed."""
    return one.checkpoints()[-1] == "base" or set(one.seeds) == set(other.seeds)


def _is_comparable(arm: Arm, judged: Arm) -> bool:
    """It answers freely, on the judged arm's splits and under the same limit and scoring."""
    return (
        "auto" in arm.evaluate.modes
        and set(arm.evaluate.splits or ()) == set(judged.evaluate.splits or ())
        and arm.evaluate.max_tokens == judged.evaluate.max_tokens
        and arm.scoring == judged.scoring
    )


def _draws_alike(arm: Arm, judged: Arm) -> bool:
    return set(arm.seeds) == set(judged.seeds) and arm.evaluate.engine == judged.evaluate.engine


def _free_name(wanted: str, taken: Collection[str]) -> str:
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def _judged_against(experiment: Experiment, baseline: str | Literal[False]) -> Experiment:
    return replace(experiment, report=experiment.report.model_copy(update={"baseline": baseline}))
