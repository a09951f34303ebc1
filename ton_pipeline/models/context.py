"""Whether prompts fit the model's context, and training the disk."""

import shutil
from collections.abc import Iterable
from typing import Any

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.prompts import Template, template
from ton_pipeline.data.examples import held_out, read_examples, training_examples
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.last_layer import has_gated_mlp
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.runtime.job import Job
from ton_pipeline.stages.checks import ModelCheck

DISK_BYTES = {"full": 32, "lora": 0.5}
"""For each parameter: two float32 models, and two checkpoints with Adam's moments while one replaces the other."""


def refuse_what_cannot_work(check: ModelCheck, job: Job[Any]) -> None:
    source, wording = ModelSource(job.project, check), template(job.project, check.prompt.template)
    prompter = source.prompter
    if check.fast_only and not prompter.family:
        raise TonError(f"{check.fast_only}: `{prompter.config.model_type}` models do not support it. Remove it.")
    if check.fits_choice and not prompter.family and not has_gated_mlp(prompter.config, check.trust_remote_code):
        raise TonError(
            f"choice: it edits a gated MLP in the last layer, which `{prompter.config.model_type}` models lack. "
            "Use `grpo.think_price` without `choice`, which trains the choice during GRPO."
        )
    if check.held_out_tokens:
        examples = held_out(read_examples(job.project, job.inputs["dataset"]), check.splits)
        held_out_prompts(prompter, examples, wording, check.held_out_tokens)
    if check.training_tokens:
        training_prompts(prompter, training_examples(job), wording, check.training_tokens)
    if check.method:
        _refuse_a_small_disk(source, check.method)


def held_out_prompts(
    prompter: Prompter, examples: Iterable[Example], wording: Template, max_tokens: int
) -> list[Prompt]:
    """Leaving one out would change the score, so every one must fit."""
    prompts = []
    for example in examples:
        prompts.append(prompter.prompt(example, wording))
        if len(prompts[-1].ids) + max_tokens > prompter.context:
            raise TonError(_overflow(prompter, example, prompts[-1], "evaluate", max_tokens))
    return prompts


def training_prompts(
    prompter: Prompter, examples: list[Example], wording: Template, max_tokens: int
) -> dict[str, Prompt]:
    """The prompt of each example that fits, by its id. Most must."""
    prompts = {example.example_id: prompter.prompt(example, wording) for example in examples}
    over = [example for example in examples if len(prompts[example.example_id].ids) + max_tokens > prompter.context]
    if 2 * len(over) > len(examples):
        raise TonError(_overflow(prompter, over[0], prompts[over[0].example_id], "grpo", max_tokens))
    for example in over:
        del prompts[example.example_id]
    return prompts


def _overflow(prompter: Prompter, example: Example, prompt: Prompt, section: str, max_tokens: int) -> str:
    return (
        f"The prompt of example {example.example_id} has {len(prompt.ids)} tokens. With `{section}.max_tokens` at "
        f"{max_tokens}, that is over the model's context of {prompter.context}. Lower that or `image.max_pixels`, "
        f"or shorten the question: {example.question[:80]}"
    )


def _refuse_a_small_disk(source: ModelSource, method: str) -> None:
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
