"""Greedy completions of a checkpoint in each mode, kept in shards."""

from collections.abc import Sequence

from ton_pipeline.answers.completion import thought_so_far
from ton_pipeline.engines.factory import RequestLimits
from ton_pipeline.engines.shards import ShardedRunner
from ton_pipeline.hashing import digest
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Prompt, Request
from ton_pipeline.runtime.store.tables import Record

REMOTE_SHARD = 256
Prompts = dict[str, Prompt]
"""An example's prompt in each mode."""


def prompt_key(prompt: Prompt) -> str:
    """A hash of all that the model is given. A stored image is named by its pixels."""
    return digest([image.stem for image in prompt.images], prompt.text, prompt.frame)


def predict(
    engine: Engine, prompter: Prompter, batch: Sequence[Prompts], max_tokens: int, *, untrained: bool = False
) -> list[dict[str, Record]]:
    """Every mode of every example in one call, so that they share what they can.

    An `untrained` model answers as its users know it, so its mode `auto` starts with what its template would write.
    """
    prefill = prompter.encode(prompter.block.prefill) if untrained else ()
    forcing = prompter.forcing
    requests = {}
    for index, prompts in enumerate(batch):
        for mode, prompt in prompts.items():
            requests[index, mode] = Request(prompt, 0, *((prefill, ()) if mode == "auto" else forcing.steer(mode)))
            if mode != "direct" and "skip" not in prompts:  # the forced skip gives `p_skip`
                requests[index, "skip"] = Request(prompt, 0, forcing.skip, score_only=True)
    generations = dict(zip(requests, engine.generate(list(requests.values()), max_tokens, 0), strict=True))

    def record(index: int, mode: str, prompt: Prompt) -> Record:
        generation, p_skip = generations[index, mode], None
        if mode != "direct" and max_tokens >= forcing.decision.stop:
            p_skip = forcing.p_skip(generations[index, "skip"].forced_log_probs)
        text = prompter.decode(generation.ids)
        return {
            "completion": text,
            "truncated": generation.truncated,
            "prompt_tokens": len(prompt.ids),
            "completion_tokens": len(generation.ids),
            "thought_tokens": len(prompter.encode(thought_so_far(text))),
            "p_skip": p_skip,
            "frame": list(prompt.frame),
        }

    return [{mode: record(i, mode, prompt) for mode, prompt in prompts.items()} for i, prompts in enumerate(batch)]


def complete(
    runner: ShardedRunner, checkpoint: str, asked: Sequence[Prompts], max_tokens: int, batch_size: int
) -> list[dict[str, Record]]:
    """`predict` in shards. They are keyed by the weights, so arms that share a checkpoint share them."""

    def work(engine: Engine, source: ModelSource, batch: list[Prompts]) -> list[dict[str, Record]]:
        return predict(engine, source.prompter, batch, max_tokens, untrained=checkpoint == "base")

    source = runner.source
    keys = [digest({mode: prompt_key(prompt) for mode, prompt in prompts.items()}) for prompts in asked]
    limits = RequestLimits.of((prompt for prompts in asked for prompt in prompts.values()), max_tokens)
    identity = digest(source.identity(checkpoint), source.engine, max_tokens, source.params.version)
    size = batch_size if source.engine == "transformers" else REMOTE_SHARD
    folder, tasks = source.project.cache / "predictions" / identity, dict(zip(keys, asked, strict=True))
    results = runner.run(checkpoint, folder, tasks, runner.engine_at(checkpoint, limits), work, size)
    return [results[key] for key in keys]
