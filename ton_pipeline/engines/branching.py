"""Branches and continuations of completions, on any engine."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ton_pipeline.engines.remote import RemoteEngine
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Branching, Engine, Generation, Ids, Request, through_the_end


def generate_with_branches(
    engine: Engine, requests: Sequence[Request], max_tokens: int, temperature: float
) -> list[Generation]:
    """Our decoder reads the branches in the same pass. Any other engine gets a second round of requests."""
    if isinstance(engine, PackedDecoder):
        return engine.generate(requests, max_tokens, temperature)
    generations = engine.generate([replace(each, branching=None) for each in requests], max_tokens, temperature)
    for branching in dict.fromkeys(each.branching for each in requests if each.branching):
        own = [index for index, each in enumerate(requests) if each.branching == branching]
        branches = _branches(engine, [(requests[index], generations[index].ids) for index in own], branching)
        for index, found in zip(own, branches, strict=True):
            generations[index] = replace(generations[index], branches=found)
    return generations


def continuations(
    engine: Engine,
    requests: Sequence[Request],
    max_tokens: int,
    temperature: float,
    end_ids: frozenset[int] = frozenset(),
) -> list[Ids]:
    """What follows each request's forced tokens, which may be many: up to `max_tokens`, or through one of `end_ids`."""
    if not requests:
        return []
    if isinstance(engine, RemoteEngine):
        return engine.continuations(requests, max_tokens, temperature, end_ids)
    written = []
    if isinstance(engine, PackedDecoder):  # it would decode forced tokens one by one, and prefills a prompt at once
        longer = [replace(r, prompt=replace(r.prompt, ids=r.prompt.ids + r.forced), forced=()) for r in requests]
        written = [generation.ids for generation in engine.generate(longer, max_tokens, temperature)]
    else:
        for _, group in groupby(requests, lambda request: request.prompt):  # one batch of them all would not fit
            batch = list(group)
            limit = max(len(request.forced) for request in batch) + max_tokens
            for request, generation in zip(batch, engine.generate(batch, limit, temperature), strict=True):
                written.append(generation.ids[len(request.forced) :][:max_tokens])
    return [through_the_end(ids, end_ids) for ids in written]


def _branches(
    engine: Engine, completions: list[tuple[Request, Ids]], branching: Branching
) -> list[tuple[tuple[int, Ids], ...]]:
    points = [[at for at in range(len(ids)) if branching.is_point(ids[:at])] for _, ids in completions]
    requests = [
        Request(request.prompt, forced=ids[:at] + branching.forced)
        for (request, ids), own in zip(completions, points, strict=True)
        for at in own
    ]
    written = iter(continuations(engine, requests, branching.max_tokens, 0, branching.end_ids))
    return [tuple((at, next(written)) for at in own) for own in points]
