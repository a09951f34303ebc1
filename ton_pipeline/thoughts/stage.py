"""Reverse thinking: the base model sees the image, the question and the answer, and writes the thought between."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import Example, training_examples
from ton_pipeline.engines.opening import Room, open_engine
from ton_pipeline.engines.server import TeacherEngine
from ton_pipeline.errors import TonError
from ton_pipeline.execution.shards import Compute, in_shards
from ton_pipeline.experiment.placement import Server
from ton_pipeline.experiment.schema import Scoring, Thoughts
from ton_pipeline.hashing import digest, seed_of
from ton_pipeline.job import Figures, Job
from ton_pipeline.modeling.sequences import Engine, Prompt, Request
from ton_pipeline.models.fit import answer_tokens, refuse_later_failures
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.prompts import template
from ton_pipeline.store.tables import Record, write_table
from ton_pipeline.thoughts.quality import fault_of
from ton_pipeline.thoughts.verifying import leads_to_answer

SHARD = {"vllm": 512, "server": 128, "transformers": 32}
Task = tuple[Example, Prompt]


def run(job: Job) -> Figures:
    settings, source = job.section(Thoughts), ModelSource(job)
    examples = training_examples(job)
    refuse_later_failures(source)
    results = {example.example_id: _own_thought(example, source.prompter) for example in examples if example.thought}
    _write_missing(job, source, [example for example in examples if not example.thought], results)

    records = [{"example_id": example.example_id, **results[example.example_id]} for example in examples]
    kept = [record for record in records if not record["fault"]]
    rejects = [{"source_row": r["example_id"], "reason": f"thought {r['fault']}"} for r in records if r["fault"]]
    if not kept or len(rejects) > settings.max_rejected * len(records):
        causes = Counter(record["fault"] for record in records if record["fault"])
        raise TonError(
            f"{len(rejects)} of {len(records)} examples got no usable thought "
            f"({', '.join(f'{cause}: {count}' for cause, count in causes.most_common())}). "
            "Raise `thoughts.max_tokens` for truncated ones, or `thoughts.attempts` or `thoughts.max_rejected`."
        )
    write_table(job.out, "thoughts", kept)
    write_table(job.out, "rejects", rejects)
    generated = sum(record["origin"] == "reverse" for record in kept)
    return {
        "thoughts": len(kept),
        "by_reverse_thinking": generated,
        "rejected": len(rejects),
        "engine": source.engine,
    }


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
        if scorer and (usable := [index for index in pending if not results[index]["fault"]]):
            pairs = [(tasks[index][0], results[index]["thought"]) for index in usable]
            for index, leads in zip(usable, leads_to_answer(engine, prompter, scorer, pairs), strict=True):
                results[index]["fault"] = None if leads else "does not lead to the answer"
        if not (pending := [index for index in pending if results[index]["fault"]]):
            break
    return [results[index] for index in range(len(tasks))]


def _own_thought(example: Example, prompter: Prompter) -> Record:
    assert example.thought is not None
    fault = "holds a tag" if prompter.control.search(example.thought) else None
    return {"thought": example.thought, "origin": "source", "fault": fault}


def _write_missing(job: Job, source: ModelSource, examples: list[Example], results: dict[str, Record]) -> None:
    settings, prompter = job.section(Thoughts), source.prompter
    wording = template(job.project, settings.template)
    longest = settings.max_tokens + (answer_tokens(prompter, examples) if settings.verify and examples else 0)
    room = prompter.context - longest
    tasks: dict[str, Task] = {}
    for example in sorted(examples, key=lambda example: example.images):  # questions on one image share its prefill
        prompt = prompter.prompt(example, wording)
        if len(prompt.ids) > room:
            results[example.example_id] = {"fault": "has no room in the model's context"}
        else:
            tasks[digest(example.example_id, example.answer, prompt.text)] = (example, prompt)
    if tasks:
        sampling = settings.model_dump(exclude={"max_rejected", "template"})
        if settings.verify:
            sampling |= {name: job.params.get(name) for name in ("scoring", "code")}
        folder = job.project.cache / "thoughts" / digest(source.identity(), sampling, job.params["version"])
        start = functools.partial(_thinker, room=Room.of((p for _, p in tasks.values()), longest))
        written = in_shards(job, "thoughts", folder, tasks, start, SHARD[str(source.engine)])
        results |= {example.example_id: written[key] for key, (example, _) in tasks.items()}


@contextmanager
def _thinker(job: Job, room: Room) -> Iterator[Compute]:
    settings, source = job.section(Thoughts), ModelSource(job.quiet())
    opening: AbstractContextManager[Engine] = open_engine(source, "base", room)
    if settings.teacher:
        opening = nullcontext(TeacherEngine(job.placed(Server), settings.teacher, source.prompter))
    scorer = Scorer(job.project, job.section(Scoring).tolerance) if settings.verify else None
    with opening as engine:
        yield lambda tasks: reverse_think(engine, source.prompter, tasks, settings, scorer)
