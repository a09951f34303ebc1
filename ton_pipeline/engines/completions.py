"""A checkpoint's completions in each mode, kept in shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ton_pipeline.answers.completion import thought_so_far
from ton_pipeline.engines.branching import continuations, generate_with_branches
from ton_pipeline.engines.eliciting import elicit
from ton_pipeline.engines.factory import RequestLimits
from ton_pipeline.engines.shards import ShardedRunner, Work
from ton_pipeline.hashing import digest, seed_of
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.paragraphs import ROOM, paragraphs_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Ids, Prompt, Request
from ton_pipeline.runtime.store.tables import Record

REMOTE_SHARD = 256
SHARD_VERSION = 2
"""Raise it with any change to what a shard holds."""
Prompts = dict[str, Prompt]
"""An example's prompt in each mode."""


def prompt_key(prompt: Prompt) -> str:
    """A hash of all that the model is given. A stored image is named by its pixels."""
    return digest([image.stem for image in prompt.images], prompt.text, prompt.frame)


def request_seed(prompt: Prompt, seed: int = 0) -> int:
    """It does not depend on the model, so all that are compared get the same random draws."""
    return seed_of("evaluate", seed, prompt_key(prompt))


def evaluation_request(
    prompter: Prompter, prompt: Prompt, forced: Ids = (), banned: Ids = (), seed: int = 0
) -> Request:
    return Request(prompt, request_seed(prompt, seed), forced, banned, cutoff=prompter.cutoff)


def steering(prompter: Prompter, mode: str, *, untrained: bool) -> tuple[Ids, Ids]:
    """The forced and the banned tokens of a mode.

    An `untrained` model answers as its users know it, so its mode `auto` starts with what its template would write.
    """
    if mode == "auto" and untrained:
        return prompter.encode(prompter.block.prefill), ()
    return prompter.forcing.steer(mode)


def predict(
    engine: Engine,
    prompter: Prompter,
    batch: Sequence[Prompts],
    max_tokens: int,
    *,
    untrained: bool = False,
    seed: int | None = None,
    branched: bool = False,
) -> list[dict[str, Record]]:
    """Every mode of every example in one call, so that they share what they can.

    Decoding is greedy. With a `seed`, a model that already thinks has its own sampling settings, and is asked for its
    answer where no rule finds one in its reply. `branched` also reads the answer at each point of a thought.
    """
    forcing, branching = prompter.forcing, paragraphs_of(prompter).branching if branched else None
    requests = {}
    for index, prompts in enumerate(batch):
        for mode, prompt in prompts.items():
            request = evaluation_request(prompter, prompt, *steering(prompter, mode, untrained=untrained), seed or 0)
            requests[index, mode] = replace(request, branching=branching)
            if mode != "direct" and "skip" not in prompts:  # the forced skip gives `p_skip`
                requests[index, "skip"] = Request(prompt, 0, forcing.skip, score_only=True)
    temperature = 0 if seed is None else prompter.temperature
    written = generate_with_branches(engine, list(requests.values()), max_tokens, temperature)
    generations = dict(zip(requests, written, strict=True))

    def record(index: int, mode: str, prompt: Prompt) -> Record:
        generation, p_skip = generations[index, mode], None
        if mode != "direct" and max_tokens >= forcing.decision.stop:
            p_skip = forcing.p_skip(generations[index, "skip"].forced_log_probs)
        branches = {"branches": generation.branches} if branched else {}
        return _record(prompter, prompt, generation.ids) | {"p_skip": p_skip, **branches}

    replies = [{mode: record(i, mode, prompt) for mode, prompt in prompts.items()} for i, prompts in enumerate(batch)]
    if seed is not None:
        pairs = zip(batch, replies, strict=True)
        elicit(engine, prompter, [(prompts[mode], reply[mode]) for prompts, reply in pairs for mode in prompts])
    return replies


@dataclass(frozen=True)
class Generating:
    """A checkpoint's completions in shards. They are keyed by the weights, so stages and arms share them."""

    runner: ShardedRunner
    checkpoint: str
    max_tokens: int
    batch_size: int
    seed: int | None = None
    """As `predict` takes it."""
    only_edited: bool = False
    """The checkpoint is the base model but for the stop, so it is asked as an untrained model is."""

    @property
    def untrained(self) -> bool:
        return self.checkpoint == "base" or self.only_edited

    @property
    def prompter(self) -> Prompter:
        return self.runner.source.prompter

    def complete(self, asked: Sequence[Prompts], *, branched: bool = False) -> list[dict[str, Record]]:
        max_tokens, untrained, seed = self.max_tokens, self.untrained, self.seed

        def work(engine: Engine, source: ModelSource, batch: list[Prompts]) -> list[dict[str, Record]]:
            return predict(
                engine, source.prompter, batch, max_tokens, untrained=untrained, seed=seed, branched=branched
            )

        def is_final(reply: dict[str, Record]) -> bool:
            return not branched or all("branches" in record for record in reply.values())

        keys = [digest({mode: prompt_key(prompt) for mode, prompt in prompts.items()}) for prompts in asked]
        prompts = [prompt for prompts in asked for prompt in prompts.values()]
        return self._run(self.checkpoint, keys, asked, prompts, work, is_final)

    def finish(self, begun: Sequence[tuple[Prompt, Ids]]) -> list[Record]:
        """The completions that start with the given tokens, under the model's own sampling settings."""
        max_tokens, seed = self.max_tokens, self.seed or 0

        def work(engine: Engine, source: ModelSource, batch: list[tuple[Prompt, Ids]]) -> list[Record]:
            prompter, room = source.prompter, max(1, max_tokens - min(len(ids) for _, ids in batch))
            requests = [evaluation_request(prompter, prompt, ids, seed=seed) for prompt, ids in batch]
            rests = continuations(engine, requests, room, prompter.temperature)
            wholes = [(prompt, (ids + rest)[:max_tokens]) for (prompt, ids), rest in zip(batch, rests, strict=True)]
            records = [(prompt, _record(prompter, prompt, ids)) for prompt, ids in wholes]
            elicit(engine, prompter, records)
            return [record for _, record in records]

        keys = [digest(prompt_key(prompt), ids) for prompt, ids in begun]
        return self._run("replies", keys, begun, [prompt for prompt, _ in begun], work) if begun else []

    def _run(
        self,
        label: str,
        keys: list[str],
        tasks: Sequence[Any],
        prompts: list[Prompt],
        work: Work,
        is_final: Callable[[Any], bool] = lambda result: True,
    ) -> list[Any]:
        runner, source = self.runner, self.runner.source
        settings = self.max_tokens, self.untrained, self.seed if self.prompter.native else None
        identity = digest(source.identity(self.checkpoint), source.engine, SHARD_VERSION, settings)
        folder = source.project.cache / "predictions" / identity
        start = runner.engine_at(self.checkpoint, RequestLimits.of(prompts, self.max_tokens + ROOM))
        size = self.batch_size if source.engine == "transformers" else REMOTE_SHARD
        results = runner.run(label, folder, dict(zip(keys, tasks, strict=True)), start, work, size, is_final)
        return [results[key] for key in keys]


def _record(prompter: Prompter, prompt: Prompt, ids: Ids) -> Record:
    text = prompter.decode(ids)
    return {
        "completion": text,
        "ids": ids,
        "truncated": not ids or ids[-1] not in prompter.end_ids,
        "prompt_tokens": len(prompt.ids),
        "completion_tokens": len(ids),
        "thought_tokens": len(prompter.encode(thought_so_far(text))),
        "frame": list(prompt.frame),
    }
