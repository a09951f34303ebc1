"""`ton probe`: a trial with more held-out rows, and a reading of how the model answered them."""

import functools
from collections import defaultdict
from statistics import fmean

import numpy as np

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.capacity.probe import Lengths, Pair, finding_of, mean, savings, slices
from ton_pipeline.capacity.trial import HELD_OUT, Trial
from ton_pipeline.cli import trial as trial_command
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.progress import Display
from ton_pipeline.cli.run import run_experiment
from ton_pipeline.cli.selection import experiment_name, nodes_of, select
from ton_pipeline.data.examples import subject_of
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.query import Result
from ton_pipeline.results.warehouse.verdicts import verdicts
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import with_pinned_baseline
from ton_pipeline.stages.predictions import PredictionsParams
from ton_pipeline.stages.scores import SCORES
from ton_pipeline.stages.thoughts import THOUGHTS

BOTH_FORCED = {"evaluate.modes": ["auto", "think", "skip"]}


def run_probe(project: Project, experiment: str, arms: list[str], size: int) -> None:
    run_experiment(project, experiment, "dataset", arms, trial=False)
    name, display = experiment_name(experiment), Display()
    plan = with_pinned_baseline(plan_project(project, STAGES), name)
    nodes = select(nodes_of(plan, name), None, arms)
    for warning in preflight(project, nodes):
        display.warn(warning)
    trial_command.run_trial(plan, nodes, display, size, BOTH_FORCED, functools.partial(read_trial, plan))


def read_trial(plan: Plan, trial: Trial) -> None:
    """Prints one reading for each model: of the arm that the report judges, or else of the first that has it."""
    scored = [node for node in trial.nodes if node.stage.name == "scores"]
    report = plan.reports[scored[0].experiment]
    by_model: dict[str, Node] = {}
    for node in sorted(scored, key=lambda node: node.arm != report.arm):
        by_model.setdefault(_evaluation(node).model, node)
    for model, node in by_model.items():
        # The last checkpoint has had the most chance to learn the format, without which no answer counts.
        checkpoint = _evaluation(node).evaluate.checkpoints[-1]
        pairs = _pairs(trial, node, checkpoint)
        print(f"\n{model}, as the trial's checkpoint `{checkpoint}` of {node.arm}, on {len(pairs)} unseen examples:\n")
        show(pairs, report.margin, _taught_lengths(trial, node, pairs))


def _evaluation(scores: Node) -> PredictionsParams:
    params = scores.parents["predictions"].params
    assert isinstance(params, PredictionsParams)
    return params


def _pairs(trial: Trial, scores: Node, checkpoint: str) -> list[Pair]:
    predictions = SCORES.read(trial.output(scores))
    rows = {(row["example_id"], row["mode"]): row for row in predictions if row["checkpoint"] == checkpoint}
    held_out = [example for example in trial.sample if example.split == HELD_OUT]
    return [Pair(example, rows[example.example_id, "think"], rows[example.example_id, "skip"]) for example in held_out]


def _taught_lengths(trial: Trial, scores: Node, pairs: list[Pair]) -> Lengths | None:
    """Of the completions that SFT teaches, if the arm has it. A fully trained model's are about as long."""
    from ton_pipeline.models.loading import ModelSource  # it loads torch

    thoughts = next((node for node in scores.lineage() if node.stage.name == "thoughts"), None)
    if not thoughts:
        return None
    params = Outputs(trial.scratch).params(scores.parents["predictions"])
    assert isinstance(params, PredictionsParams)
    prompter = ModelSource(trial.scratch, params).prompter
    answers = {example.example_id: example.answer for example in trial.sample}
    taught = [(row["thought"], answers[row["example_id"]]) for row in THOUGHTS.read(trial.output(thoughts))]

    def tokens(thought: str, answer: str) -> int:
        return len(prompter.target(prompter.completion(thought, answer)))

    return Lengths(
        prompt=fmean(pair.think["prompt_tokens"] for pair in pairs),
        think=fmean(tokens(thought, answer) for thought, answer in taught),
        skip=fmean(tokens(SKIP, answer) for _, answer in taught),
    )


def show(pairs: list[Pair], margin: float, taught: Lengths | None) -> None:
    modes = {"think": [pair.think for pair in pairs], "skip": [pair.skip for pair in pairs]}
    overall = [
        (mode, mean(rows, "correct"), mean(rows, "format_ok"), round(mean(rows, "completion_tokens")))
        for mode, rows in modes.items()
    ]
    print_table(Result(["forced to", "accuracy", "format rate", "output tokens"], overall))
    by_column = [
        (column, value, len(part), fmean(p.think["correct"] for p in part), fmean(p.skip["correct"] for p in part))
        for (column, value), part in slices(pairs).items()
    ]
    if by_column:
        print()
        print_table(Result(["column", "value", "n", "forced to think", "forced to skip"], by_column))

    gain, low, high = _gain(pairs, margin)
    print(f"\nThinking gains {100 * gain:+.1f} points, with a 95% interval of {100 * low:+.1f} to {100 * high:+.1f}.")
    finding = finding_of(pairs, (low, high), margin, has_sft=taught is not None)
    print(finding.value, *savings(pairs, finding, taught), sep="\n")


def _gain(pairs: list[Pair], margin: float) -> tuple[float, float, float]:
    """The accuracy that thinking adds, and its interval. The questions on one image count as one observation."""
    counts: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for pair in pairs:
        counts[subject_of(pair.example)] += (pair.think["correct"], pair.skip["correct"], 1)
    think_I, skip_I, asked_I = np.stack(list(counts.values()), axis=1)
    (compared,) = verdicts(np.stack([think_I, skip_I]), asked_I, margin, [(0, 1)])
    return compared["difference"], compared["difference_low"], compared["difference_high"]
