"""Gives each training example a thought: its own, the model's own sample, or one by reverse thinking."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ton_pipeline.answers.prompts import template, think_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.engines.completions import prompt_key
from ton_pipeline.engines.factory import RequestLimits
from ton_pipeline.engines.shards import ShardedRunner
from ton_pipeline.engines.teacher import TeacherEngine
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.hashing import digest
from ton_pipeline.models.context import answer_tokens
from ton_pipeline.models.forcing import Unthinking
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine
from ton_pipeline.runtime.experiment.placement import Server
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.thoughts.own_samples import own_samples
from ton_pipeline.thoughts.reverse_thinking import Task, reverse_think
from ton_pipeline.thoughts.settings import Thoughts

LARGE_LOSS = 0.1
"""Above this share of examples without a thought, the run warns."""
FEW_FAILURES, PATIENT_RUNS = 0.02, 3
"""Where a teacher failed to reply on a larger share, the stage stops to ask again, until that many runs have tried."""


def thoughts_for(
    runner: ShardedRunner, examples: list[Example], settings: Thoughts, tolerance: float, cache: Path, shard: int
) -> list[Record]:
    """A record for each example, with its thought and where that came from, or with the `fault` that rejects it."""
    prompter = runner.source.prompter
    results = {e.example_id: _supplied(e, prompter) for e in examples if e.thought and settings.supplied}
    lacking = [example for example in examples if example.example_id not in results]
    results |= _generated(runner, lacking, settings, tolerance, cache, shard)
    return [{"example_id": example.example_id, **results[example.example_id]} for example in examples]


def check_losses(records: list[Record], settings: Thoughts, warn: Callable[[str], None]) -> None:
    """Raises where too many examples got no thought, and warns where many did."""
    if (cut_off := sum(record.get("cut_off", False) for record in records)) > LARGE_LOSS * len(records):
        warn(
            f"On {cut_off} of {len(records)} examples the model still thought after {settings.max_tokens} tokens. "
            "Raise `thoughts.max_tokens`, `grpo.max_tokens` and `evaluate.max_tokens`."
        )
    causes = Counter(record["fault"] for record in records if record["fault"])
    rejected = causes.total()
    loss = (
        f"{rejected} of {len(records)} examples got no usable thought "
        f"({', '.join(f'{cause}: {count}' for cause, count in causes.most_common())}). "
        "Raise `thoughts.max_tokens` for truncated ones, or `thoughts.attempts`"
    )
    if rejected == len(records) or rejected > settings.max_rejected * len(records):
        raise TonError(f"{loss} or `thoughts.max_rejected`.")
    if rejected > LARGE_LOSS * len(records):
        warn(f"{loss}. The table `rejects` lists them, and they stay out of SFT.")


def _supplied(example: Example, prompter: Prompter) -> Record:
    assert example.thought is not None
    fault = "holds a tag" if prompter.control.search(example.thought) else None
    return {"thought": example.thought, "origin": "source", "fault": fault}


def _generated(
    runner: ShardedRunner, examples: list[Example], settings: Thoughts, tolerance: float, cache: Path, shard: int
) -> dict[str, Record]:
    prompter, wording = runner.source.prompter, template(runner.source.project, settings.template)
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
    prompts = [prompt for _, prompt in tasks.values()]
    prompts += [prompter.prompt(example, think_prompt) for example, _ in tasks.values() if prompter.native]
    start = runner.engine_at("base", RequestLimits.of(prompts, longest))
    if settings.teacher:
        start = functools.partial(_teacher, runner.placement.server, settings.teacher)
    work = functools.partial(write_thoughts, settings, tolerance)
    written = runner.run("thoughts", cache, tasks, start, work, shard, lambda result: not result.get("passing"))
    _wait_for_the_teacher(cache, [key for key in tasks if written[key].get("passing")], len(tasks))
    return results | {example.example_id: written[key] for key, (example, _) in tasks.items()}


def _teacher(server: Server, name: str, source: ModelSource) -> AbstractContextManager[Engine]:
    return nullcontext(TeacherEngine(server, name, source.prompter))


def write_thoughts(
    settings: Thoughts, tolerance: float, engine: Engine, source: ModelSource, tasks: list[Task]
) -> list[Record]:
    """A model that already thinks uses reverse thinking only where none of its own samples is right."""
    prompter = source.prompter
    scorer = Scorer(source.project, tolerance, native=prompter.native)
    verifier = scorer if settings.verify else None
    if settings.teacher or not prompter.native:
        return reverse_think(engine, prompter, tasks, settings, verifier)
    samples = own_samples(engine, prompter, [example for example, _ in tasks], settings, scorer)
    if lacking := [index for index, sample in enumerate(samples) if "thought" not in sample]:
        again = [tasks[index] for index in lacking]
        written = reverse_think(Unthinking(engine, prompter), prompter, again, settings, verifier)
        for index, record in zip(lacking, written, strict=True):
            samples[index] |= record
    return samples


def _wait_for_the_teacher(folder: Path, failed: list[str], asked: int) -> None:
    """A stored output is final, and training would start from it. So a server's bad hour must not reach the store."""
    runs = Counter(read_json(folder / "failures", {})) + Counter(failed)
    write_json(folder / "failures", runs)
    if sum(runs[key] < PATIENT_RUNS for key in failed) > FEW_FAILURES * asked:
        raise TonError(
            f"The teacher gave an error or an empty reply for {len(failed)} of {asked} examples. Run again to ask for "
            f"just those. An example that fails in {PATIENT_RUNS} runs is rejected."
        )
