"""`ton probe`."""

import functools
import multiprocessing
import os
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from statistics import fmean

from ton_pipeline import machine
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.progress import Display, clock
from ton_pipeline.cli.run import run_experiment
from ton_pipeline.cli.selection import experiment_name, nodes_of, select
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.probe.forecast import Answered, Forecast, Probed, Saving, forecast, slices
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.query import Result
from ton_pipeline.runtime.params import ModelFields
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.runs import running
from ton_pipeline.runtime.workers import devices
from ton_pipeline.runtime.workers.supervisor import end_with_parent
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.predictions import PredictionsParams

FINDINGS = {
    "helps": "Thinking helps this model here, so it has a choice to learn.",
    "never_think": "Never thinking is enough, because thinking gains less than the margin. Set `corpus.dropout: 1`.",
    "too_weak": "The sample cannot tell whether thinking helps, because the base model is seldom right either way.",
    "untaught": (
        "The sample cannot tell whether thinking will help. The base model shows no gain, but SFT on your thoughts may "
        "teach it the examples that it gets wrong."
    ),
    "too_few": "The sample cannot tell whether thinking helps. Raise `--examples`.",
}


def run_probe(project: Project, experiment: str, arms: list[str], size: int) -> None:
    run_experiment(project, experiment, "dataset", arms, trial=False)
    plan, display = plan_project(project, STAGES), Display()
    waiting = functools.cache(lambda: display.warn("Waiting for another stage to finish with its device."))
    for (name, model, _), nodes in _by_model(select(nodes_of(plan, experiment_name(experiment)), None, arms)).items():
        placement = nodes[-1].placement
        with running(project) as scratch, devices.turn(project, placement.vllm.tensor_parallel, waiting) as gpus:
            os.environ.update(machine.worker_environment())
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    probed = pool.submit(_in_a_worker, project, nodes, size, scratch, gpus).result()
                except BrokenProcessPool:
                    raise TonError("The probe was killed, most likely for lack of memory.") from None
        print(f"\n{model} on {len(probed.sample)} training examples of {name}, before any training:\n")
        show(probed, plan.reports[name].margin)


def _by_model(nodes: list[Node]) -> dict[tuple[str, str, str], list[Node]]:
    """The stages of the arms that share a dataset and a model, with parents first."""
    groups: dict[tuple[str, str, str], dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        if node.stage.name == "scores" and isinstance(params := node.parents["predictions"].params, PredictionsParams):
            model = digest(params.model_dump(mode="json", include=set(ModelFields.__annotations__)))
            groups[node.experiment, params.model, model] |= dict.fromkeys(node.lineage())
    return {key: list(group) for key, group in groups.items()}


def _in_a_worker(project: Project, nodes: list[Node], size: int, scratch: Path, gpus: list[str]) -> Probed:
    end_with_parent()
    os.environ.update(machine.QUIET, CUDA_VISIBLE_DEVICES=",".join(gpus))
    from ton_pipeline.probe.run import probe

    with Display() as display:
        display.started("probe", time.time())
        return probe(project, nodes, size, scratch, lambda event: display.event("probe", event, time.time()))


def show(probed: Probed, margin: float) -> None:
    sample = probed.sample
    expected = forecast(sample, margin, outside_thoughts=probed.outside_thoughts)
    ways = {"without thinking": [each.skip for each in sample], "with thinking": [each.think for each in sample]}
    rows = [(name, fmean(w.correct for w in own), round(fmean(w.tokens for w in own))) for name, own in ways.items()]
    print_table(Result(["asked", "accuracy", "output tokens"], rows))
    if sliced := slices(sample):
        print()
        print_table(Result(["column", "value", "n", "without thinking", "with thinking"], sliced))
    print("", *_sentences(sample, expected), "", sep="\n")
    if probed.seconds is None:
        print("The probe times only a fast-path model on one device. `ton run --trial` projects the time of this run.")
    elif not probed.seconds:
        print("Every stage is done already.")
    else:
        times = {**probed.seconds, "all": sum(probed.seconds.values())}
        print_table(Result(["asset", "expected minutes"], [(asset, clock(each)) for asset, each in times.items()]))


def _sentences(sample: list[Answered], expected: Forecast) -> list[str]:
    helped = sum(each.think.correct > each.skip.correct for each in sample)
    harmed = sum(each.think.correct < each.skip.correct for each in sample)
    lines = [
        f"Thinking makes {helped} answers right and {harmed} wrong: {100 * expected.gain:+.1f} points, with a 95% "
        f"interval of {100 * expected.gain_low:+.1f} to {100 * expected.gain_high:+.1f}.",
        FINDINGS[expected.finding],
        f"Trained always to think, it would write {fmean(each.think.taught_tokens for each in sample):.0f} tokens.",
    ]
    if expected.finding in ("never_think", "too_weak"):
        return [*lines, f"Never thinking saves {_saved(expected.never_think)}, which is the most that training can."]
    return [
        *lines,
        f"Skipping the {expected.cautious.skips:.0%} that need no thought saves {_saved(expected.cautious)}.",
        f"Thinking only where it helped saves {_saved(expected.bold)}. Expect a saving between the two.",
    ]


def _saved(saving: Saving) -> str:
    return f"{saving.output_tokens:.0%} of the output tokens and {saving.all_tokens:.0%} of all tokens"
