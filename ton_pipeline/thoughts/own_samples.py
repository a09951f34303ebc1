"""The thoughts of a model that already thinks: its own samples that end in the right answer."""

from collections.abc import Sequence

from ton_pipeline.answers.completion import TAG
from ton_pipeline.answers.native import style_of
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example
from ton_pipeline.hashing import seed_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Request
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.thoughts.settings import Thoughts


def own_samples(
    engine: Engine, prompter: Prompter, examples: Sequence[Example], settings: Thoughts, scorer: Scorer
) -> list[Record]:
    """For each example its thought, or without one, whether its last sample was `cut_off`."""
    prompts, results = [prompter.prompt(example, think_prompt) for example in examples], dict[int, Record]()
    for attempt in range(settings.attempts if settings.temperature else 1):
        if not (pending := [index for index in range(len(examples)) if "thought" not in results.get(index, {})]):
            break
        seeds = {index: seed_of(settings.seed, examples[index].example_id, "own", attempt) for index in pending}
        requests = [Request(prompts[index], seed, *prompter.forcing.steer("think")) for index, seed in seeds.items()]
        for index, sample in zip(
            pending, engine.generate(requests, settings.max_tokens, settings.temperature), strict=True
        ):
            example, text = examples[index], prompter.decode(sample.ids)
            completion, match = scorer.score(example.kind, text, example.answer, prompts[index].frame, example.question)
            thought, results[index] = (completion.thought or "").strip(), {"cut_off": sample.truncated}
            if (
                match.correct
                and thought
                and not (sample.truncated or TAG.search(thought) or prompter.control.search(thought))
            ):
                results[index] = {"thought": thought, "origin": "own", "fault": None, "style": style_of(text)}
    return [results[index] for index in range(len(examples))]
