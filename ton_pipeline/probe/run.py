"""Probes one model on one dataset. It runs in a new process, as a stage does, and stores only image features."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import psutil

from ton_pipeline.answers.prompts import template
from ton_pipeline.data.examples import read_examples, subject_of
from ton_pipeline.engines.factory import RequestLimits, open_engine
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.hashing import draw
from ton_pipeline.models.context import training_prompts
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.probe.forecast import Answered, Probed
from ton_pipeline.probe.rehearsal import Rehearsal
from ton_pipeline.probe.sample import Asker, Lesson
from ton_pipeline.probe.timing import Timing
from ton_pipeline.project import Project
from ton_pipeline.runtime.job import Event
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.store.pins import pin
from ton_pipeline.stages.inputs import scorer_of
from ton_pipeline.stages.predictions import PredictionsParams
from ton_pipeline.stages.scores import ScoresParams
from ton_pipeline.stages.thoughts import SHARD, ThoughtsParams

P = TypeVar("P", bound=Params)
SLACK = 128
"""Tokens for the probe's own wording and for an answer."""


def probe(project: Project, nodes: list[Node], size: int, scratch: Path, report: Callable[[Event], None]) -> Probed:
    """`nodes` share their model, and the first is their dataset."""
    importing, outputs = time.time() - psutil.Process().create_time(), Outputs(project)
    dataset, params, scoring = outputs.find(nodes[0]), _first(nodes, PredictionsParams), _first(nodes, ScoresParams)
    assert dataset and params and scoring
    source = ModelSource(
        project, params.pinned(lambda *name: pin(project, *name)), warn=lambda text: report(Event(text))
    )
    wording, thoughts = template(project, params.prompt.template), _first(nodes, ThoughtsParams)
    examples = sorted(read_examples(project, dataset), key=_place)
    if thoughts and not thoughts.thoughts.supplied:
        examples = [replace(example, thought=None) for example in examples]
    if not (train := [example for example in examples if example.split == "train"]):
        raise TonError("The probe asks training rows, so that the test split stays unseen, and the dataset has none.")
    max_tokens, batch_size = params.evaluate.max_tokens, params.evaluate.batch_size
    room = max(max_tokens, thoughts.thoughts.max_tokens if thoughts else 0) + SLACK
    prompts = training_prompts(source.prompter, train[:size], wording, room)
    sample = [example for example in train if example.example_id in prompts]
    taught = bool(thoughts and thoughts.thoughts.teacher)

    asked, written, thought_seconds = list[tuple[Answered, Lesson]](), dict[str, str](), 0.0
    with open_engine(source, nodes[-1].placement, "base", RequestLimits.of(prompts.values(), room)) as engine:
        asker = Asker(source, engine, scorer_of(source, scoring.scoring), max_tokens)
        if thoughts and not taught and (lacking := [example for example in sample if not example.thought]):
            report(Event("reverse thinking", 0, len(lacking)))
            since, shard = time.monotonic(), SHARD[str(source.engine)]
            for at in range(0, len(lacking), shard):
                written |= asker.reverse_think(lacking[at : at + shard], thoughts.thoughts)
            # A smaller batch takes about as long as a whole one.
            whole = min(shard, sum(not example.thought for example in train))
            thought_seconds = (time.monotonic() - since) / max(len(lacking), whole)
        for at in range(0, len(sample), batch_size):
            report(Event("examples", at, len(sample)))
            asked += asker.ask(sample[at : at + batch_size], written, wording)
        token_seconds = None if source.engine == "transformers" else asker.seconds / asker.generated
        del asker, engine

    seconds, pending = None, {node.code_version: node for node in reversed(nodes) if not outputs.find(node)}
    if source.prompter.family and all(node.placement.execution.devices == 1 for node in nodes):
        seconds, timed = {}, [node for node in nodes if node.uses_model and pending.get(node.code_version) is node]
        if timed:
            rehearsal = Rehearsal(source, [lesson for _, lesson in asked], scratch, token_seconds)
            timing = Timing(rehearsal, examples, importing, thought_seconds, max_tokens)
            for done, node in enumerate(timed):
                report(Event("timing the stages", done, len(timed)))
                seconds[node.asset] = timing.seconds(node)
    return Probed([answered for answered, _ in asked], taught or any(each.thought for each in sample), seconds)


def _first(nodes: list[Node], kind: type[P]) -> P | None:
    return next((node.params for node in nodes if isinstance(node.params, kind)), None)


def _place(example: Example) -> float:
    """A seeded order in which the questions on one image stay together."""
    subject = subject_of(example)
    return draw("probe", subject if isinstance(subject, str) else subject[0].stem)
