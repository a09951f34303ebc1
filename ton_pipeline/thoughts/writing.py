"""Reverse thinking: the base model sees the image, the question and the answer, and writes the thought between.

A model that already thinks does so only where none of its own samples is right.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from ton_pipeline.answers.prompts import template, think_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.data.examples import training_examples
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.engines.completions import prompt_key
from ton_pipeline.engines.factory import RequestLimits, open_engine
from ton_pipeline.engines.teacher import Failed, TeacherEngine
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.hashing import digest, seed_of
from ton_pipeline.models.context import answer_tokens
from ton_pipeline.models.forcing import Unthinking
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Prompt, Request
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.runtime.workers.shards import Compute, in_shards
from ton_pipeline.stages.inputs import model_of, scorer_of
from ton_pipeline.stages.scores_keys import Scoring
from ton_pipeline.stages.thoughts import SHARD, STYLE, THOUGHTS, ThoughtsParams
from ton_pipeline.thoughts.own_samples import own_samples
from ton_pipeline.thoughts.quality import fault_of
from ton_pipeline.thoughts.settings import Thoughts
from ton_pipeline.thoughts.verifying import leads_to_answer

LARGE_LOSS = 0.1
"""Above this share of examples without a thought, the run warns."""
FEW_FAILURES, PATIENT_RUNS = 0.02, 3
"""Where a teacher failed to reply on a larger share, the stage stops to ask again, until that many runs have tried."""
Task = tuple[Example, Prompt]


def run(job: Job[ThoughtsParams]) -> Metrics:
    settings, source, examples = job.params.thoughts, model_of(job), training_examples(job)
    engine = "server" if settings.teacher else str(source.engine)
    results = {e.example_id: _supplied(e, source.prompter) for e in examples if e.thought and settings.supplied}
    results |= _write_missing(job, source, engine, [e for e in examples if e.example_id not in results])

    records = [{"example_id": example.example_id, **results[example.example_id]} for example in examples]
    if (cut_off := sum(record.get("cut_off", False) for record in records)) > LARGE_LOSS * len(records):
        job.warn(
            f"On {cut_off} of {len(records)} examples the model still thought after {settings.max_tokens} tokens. "
            "Raise `thoughts.max_tokens`, `grpo.max_tokens` and `evaluate.max_tokens`."
        )
    kept = [record for record in records if not record["fault"]]
    rejects = [{"source_row": r["example_id"], "reason": f"thought {r['fault']}"} for r in records if r["fault"]]
    causes = Counter(record["fault"] for record in records if record["fault"])
    loss = (
        f"{len(rejects)} of {len(records)} examples got no usable thought "
        f"({', '.join(f'{cause}: {count}' for cause, count in causes.most_common())}). "
        "Raise `thoughts.max_tokens` for truncated ones, or `thoughts.attempts`"
    )
    if not kept or len(rejects) > settings.max_rejected * len(records):
        raise TonError(f"{loss} or `thoughts.max_rejected`.")
    if len(rejects) > LARGE_LOSS * len(records):
        job.warn(f"{loss}. The table `rejects` lists them, and they stay out of SFT.")
    THOUGHTS.write(job.out, kept)
    REJECTS.write(job.out, rejects)
    generated = sum(record["origin"] == "reverse" for record in kept)
    metrics = {"thoughts": len(kept), "by_reverse_thinking": generated, "rejected": len(rejects), "engine": engine}
    if styles := Counter(record["style"] for record in kept if record["origin"] == "own"):
        write_json(job.out / STYLE, styles.most_common(1)[0][0])
        metrics["own_samples"] = styles.total()
    return metrics


def write_thoughts(
    engine: Engine, prompter: Prompter, tasks: Sequence[Task], settings: Thoughts, scorer: Scorer
) -> list[Record]:
    verifier = scorer if settings.verify else None
    if settings.teacher or not prompter.native:
        return reverse_think(engine, prompter, tasks, settings, verifier)
    own = own_samples(engine, prompter, [example for example, _ in tasks], settings, scorer)
    lacking = [task for task, sample in zip(tasks, own, strict=True) if "thought" not in sample]
    written = iter(
        reverse_think(Unthinking(engine, prompter), prompter, lacking, settings, verifier) if lacking else ()
    )
    return [sample if "thought" in sample else sample | next(written) for sample in own]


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


def _supplied(example: Example, prompter: Prompter) -> Record:
    assert example.thought is not None
    fault = "holds a tag" if prompter.control.search(example.thought) else None
    return {"thought": example.thought, "origin": "source", "fault": fault}


def _write_missing(
    job: Job[ThoughtsParams], source: ModelSource, engine: str, examples: list[Example]
) -> dict[str, Record]:
    settings, prompter = job.params.thoughts, source.prompter
    wording = template(job.project, settings.template)
    longest = settings.max_tokens + (answer_tokens(prompter, examples) if settings.verify and examples else 0)
    longest += len(prompter.no_thought)
    results: dict[str, Record] = {}
    tasks: dict[str, Task] = {}
    for example in sorted(examples, key=lambda example: example.images):  # questions on one image share its prefill
        prompt = prompter.prompt(example, wording)
        if len(prompt.ids) + longest > prompter.context:
            results[example.example_id] = {"fault": "has no room in the model's context"}
        else:
            tasks[digest(example.example_id, example.answer, example.kind, prompt_key(prompt))] = (example, prompt)
    if not tasks:
        return results
    folder = job.project.cache / "thoughts" / digest(edited(job.params, {"thoughts.max_rejected": 0}).keyed())
    prompts = [prompt for _, prompt in tasks.values()]
    prompts += [prompter.prompt(example, think_prompt) for example, _ in tasks.values() if prompter.native]
    start = functools.partial(_thinker, limits=RequestLimits.of(prompts, longest))
    written = in_shards(job, "thoughts", folder, tasks, start, SHARD[engine], lambda result: not result.get("passing"))
    _wait_for_the_teacher(folder, [key for key in tasks if written[key].get("passing")], len(tasks))
    return results | {example.example_id: written[key] for key, (example, _) in tasks.items()}


def _wait_for_the_teacher(folder: Path, failed: list[str], asked: int) -> None:
    """A stored output is final, and training would start from it. So a server's bad hour must not reach the store."""
    runs = Counter(read_json(folder / "failures", {})) + Counter(failed)
    write_json(folder / "failures", runs)
    if sum(runs[key] < PATIENT_RUNS for key in failed) > FEW_FAILURES * asked:
        raise TonError(
            f"The teacher gave an error or an empty reply for {len(failed)} of {asked} examples. Run again to ask for "
            f"just those. An example that fails in {PATIENT_RUNS} runs is rejected."
        )


@contextmanager
def _thinker(job: Job[ThoughtsParams], limits: RequestLimits) -> Iterator[Compute]:
    settings, scoring, source = job.params.thoughts, job.params.scoring, model_of(job.quiet())
    opening: AbstractContextManager[Engine] = open_engine(source, job.placement, "base", limits)
    if settings.teacher:
        opening = nullcontext(TeacherEngine(job.placement.server, settings.teacher, source.prompter))
    scorer = scorer_of(source, scoring or Scoring())
    with opening as engine:
        yield lambda tasks: write_thoughts(engine, source.prompter, tasks, settings, scorer)
