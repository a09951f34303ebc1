"""Checks that prompts fit the model's context, and that its checkpoints fit the disk."""

import shutil
from collections.abc import Iterable

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.prompts import Template
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Prompt

DISK_BYTES = {"full": 32, "lora": 0.5}
"""For each parameter: two float32 models, and two checkpoints with Adam's moments while one replaces the other."""


def held_out_prompts(
    prompter: Prompter, examples: Iterable[Example], wording: Template, max_tokens: int
) -> list[Prompt]:
    """Leaving one out would change the score, so every one must fit."""
    prompts: list[Prompt] = []
    for example in examples:
        prompts.append(prompter.prompt(example, wording))
        if len(prompts[-1].ids) + max_tokens > prompter.context:
            raise TonError(_overflow(prompter, example, prompts[-1], "evaluate", max_tokens))
    return prompts


def fitting_prompts(
    prompter: Prompter, examples: list[Example], wording: Template, max_tokens: int, section: str
) -> dict[str, Prompt]:
    """The prompt of each example that fits, by its id. Most must fit. `section` is where `max_tokens` is set."""
    prompts: dict[str, Prompt] = {example.example_id: prompter.prompt(example, wording) for example in examples}
    over = [example for example in examples if len(prompts[example.example_id].ids) + max_tokens > prompter.context]
    if 2 * len(over) > len(examples):
        raise TonError(_overflow(prompter, over[0], prompts[over[0].example_id], section, max_tokens))
    for example in over:
        del prompts[example.example_id]
    return prompts


def _overflow(prompter: Prompter, example: Example, prompt: Prompt, section: str, max_tokens: int) -> str:
    return (
        f"The prompt of example {example.example_id} has {len(prompt.ids)} tokens. With `{section}.max_tokens` at "
        f"{max_tokens}, that is over the model's context of {prompter.context}. Lower that or `image.max_pixels`, "
        f"or shorten the question: {example.question[:80]}"
    )


def refuse_a_small_disk(source: ModelSource, method: str) -> None:
    width = getattr(source.prompter.config.dtype, "itemsize", 2)
    parameters = sum(file.stat().st_size for file in source.folder.glob("*.safetensors")) / width
    needed, free = parameters * DISK_BYTES[method], shutil.disk_usage(source.project.store).free
    if needed > free:
        raise TonError(
            f"Training needs about {needed / 1e9:.1f} GB for models and checkpoints, and the project's disk has "
            f"{free / 1e9:.1f} GB free. Free some, with `ton gc` for example, or move the project."
        )


def answer_tokens(prompter: Prompter, examples: list[Example]) -> int:
    """Room for a reply that is only an answer."""
    return 8 + len(prompter.encode(max((each for example in examples for each in accepted(example.answer)), key=len)))
