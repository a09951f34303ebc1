"""The baseline of the verdict: the model that the user would otherwise serve.

If `model` already thinks, that is `model` untouched. Otherwise it is the judged arm trained on all its thoughts.
"""

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from ton_pipeline.errors import TonError
from ton_pipeline.models.thinking import pin_thinking, pinned_thinking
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
    arms, named = experiment.arms, experiment.report.baseline
    judged: Arm = arms[str(experiment.report.arm)]
    if named is False:
        return experiment
    if named is not None:
        is_itself = _is_same_model(arms[named], judged) and _shares_weights(arms[named], judged)
        return _judged_against(experiment, False) if is_itself else experiment

    thinks = pinned_thinking(project, judged.model, judged.revision)
    baseline = _original(judged) if thinks else _always_think(judged)
    if _is_same_model(baseline, judged):
        return _judged_against(experiment, False)
    for name, arm in arms.items():
        if _is_same_model(arm, baseline) and _is_comparable(arm, judged):
            return _judged_against(experiment, name)
    name = _free_name("original" if thinks else "always-think", arms)
    return _judged_against(replace(experiment, arms={**arms, name: baseline}), name)


def with_pinned_baseline(plan: Plan, file: str) -> Plan:
    """The plan made again, once it is known whether the models of this file's default baselines think.

    The first call for a model may use the network and load transformers. It comes before every launch.
    """
    project = plan.project
    experiments = load_experiments(project, project.experiments()[file], plan.stages)
    judged = [each.arms[str(each.report.arm)] for each in experiments if each.report.baseline is None]
    for arm in judged:
        pin_thinking(project, arm.model, arm.revision, remote_code=arm.trust_remote_code)
    any_thinks = any(pinned_thinking(project, arm.model, arm.revision) for arm in judged)
    return plan_project(project, plan.stages) if any_thinks else plan


def refuse_a_wrong_baseline(plan: Plan, experiment: str) -> None:
    """For a run whose assets were selected from a plan that may have been made before the model was looked at."""
    right = with_pinned_baseline(plan, str(plan.file_of(experiment))).reports.get(experiment)
    if right and right.baseline != plan.reports[experiment].baseline:
        raise TonError(
            f"The model of `{experiment}` already thinks, so its baseline is not the one that this run was planned "
            "with. Nothing was trained. Materialize it again once the definitions have been reloaded."
        )


def _original(judged: Arm) -> Arm:
    """Decoding is greedy and nothing is trained, so a second seed would repeat the first."""
    untrained = edited(judged, NO_SKIPPING | {"sft": None, "grpo": None, "seeds": judged.seeds[:1]})
    return _evaluated_at(untrained, "base")


def _always_think(judged: Arm) -> Arm:
    """It is trained as far as the judged checkpoint is, and no further."""
    last = judged.checkpoints()[-1]
    if last == "grpo":
        return _evaluated_at(edited(judged, NO_SKIPPING), "grpo")
    if last != "base" and judged.sft:
        return _evaluated_at(edited(judged, NO_SKIPPING | {"grpo": None}), "sft")
    return _original(judged)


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


def _free_name(wanted: str, taken: Collection[str]) -> str:
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def _judged_against(experiment: Experiment, baseline: str | Literal[False]) -> Experiment:
    return replace(experiment, report=experiment.report.model_copy(update={"baseline": baseline}))
