"""Reverse thinking: the base model sees the image, the question and the answer, and writes the thought between."""

from collections.abc import Sequence

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.engines.teacher import Failed
from ton_pipeline.example import Example
from ton_pipeline.hashing import seed_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Prompt, Request
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.thoughts.quality import fault_of
from ton_pipeline.thoughts.settings import Thoughts
from ton_pipeline.thoughts.verifying import leads_to_answer

Task = tuple[Example, Prompt]


def reverse_think(
    engine: Engine, prompter: Prompter, tasks: Sequence[Task], settings: Thoughts, scorer: Scorer | None = None
) -> list[Record]:
    """A thought for each task, or the fault of its last attempt. With `scorer`, each must lead to its answer."""
    results: dict[int, Record] = {}
    pending = list(range(len(tasks)))
    for attempt in range(settings.attempts if settings.temperature else 1):
        seeds = [seed_of(settings.seed, tasks[index][0].example_id, attempt) for index in pending]
        requests = [Request(tasks[index][1], seed) for index, seed in zip(pending, seeds, strict=True)]
        generations = engine.generate(requests, settings.max_tokens, settings.temperature)
        for index, generation in zip(pending, generations, strict=True):
            thought = prompter.decode(generation.ids).strip()
            fault = fault_of(thought, tasks[index][0].answer, truncated=generation.truncated, control=prompter.control)
            results[index] = {"thought": thought, "origin": "reverse", "fault": fault}
            if isinstance(generation, Failed):
                results[index] |= {"fault": generation.cause, "passing": generation.passing}
        if scorer and (usable := [index for index in pending if not results[index]["fault"]]):
            pairs = [(tasks[index][0], results[index]["thought"]) for index in usable]
            for index, leads in zip(usable, leads_to_answer(engine, prompter, scorer, pairs), strict=True):
                results[index]["fault"] = None if leads else "does not lead to the answer"
        if not (pending := [index for index in pending if results[index]["fault"]]):
            break
    return [results[index] for index in range(len(tasks))]
