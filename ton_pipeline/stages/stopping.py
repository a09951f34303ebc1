"""What several stages must know while they are planned: which model the choice edits, and whether it learns to stop."""

from dataclasses import replace

from ton_pipeline.models.thinking import already_thinks
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.stages.keys import PipelineKeys
from ton_pipeline.stages.skip_sft import model_after_sft


def model_so_far(scope: Scope) -> Node | None:
    """The arm's last stage of training. Without one, the choice edits the base model."""
    return scope.nodes.get("grpo") or model_after_sft(scope)


def stops_early(scope: Scope) -> bool:
    """`choice.stop`, with its default."""
    keys = scope.keys(PipelineKeys)
    if not keys.choice:
        return False
    if keys.choice.stop is not None:
        return keys.choice.stop
    return already_thinks(scope.project, scope.settings) and not (keys.grpo and keys.grpo.price_key())


def only_stops(scope: Scope) -> bool:
    """Whether a skip is just a stop at the start, as in an untrained model that already thinks.

    A model that we taught skips of its own accord, which a second edit has to overrule.
    """
    keys = scope.keys(PipelineKeys)
    return stops_early(scope) and not (keys.sft or keys.grpo) and already_thinks(scope.project, scope.settings)


def any_arm_only_stops(scope: Scope) -> bool:
    """Whether an arm of the experiment labels the thoughts of this arm's base model."""
    arms = (arm for arm in scope.experiment.arms.values() if arm.model == scope.settings.model)
    return any(only_stops(replace(scope, settings=arm)) for arm in arms)


def draws_seed(scope: Scope) -> int:
    """The seed of the evaluation's random draws. Only a model that already thinks is sampled."""
    return scope.seed if already_thinks(scope.project, scope.settings) else 0
