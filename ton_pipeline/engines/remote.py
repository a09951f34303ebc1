"""The base class of the vLLM engines. A mode is forced by adding its tokens to the prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import seed_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Generation, Ids, Prompt, Request

BIASED = 900
"""vLLM takes a bias for 1,024 tokens at most."""


@dataclass(frozen=True)
class Call:
    prompt: Prompt
    forced: Ids
    sampling: dict[str, Any]
    """Under the names that vLLM's `SamplingParams` and its server have in common."""


@dataclass(frozen=True)
class Reply:
    prompt_ids: list[int]
    """With the forced tokens."""
    prompt_log_probs: list[float]
    """Of the tokens after the prompt itself, where the call asked for them."""
    ids: list[int]
    """The tokens that were sampled."""
    log_probs: list[float]


class RemoteEngine:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter

    def use(self, checkpoint: Path) -> None:
        """From now on, generates with the adapter or the whole model in that folder."""
        raise NotImplementedError

    def sleep(self) -> None:
        """Gives up its memory on the GPU until `wake`, if it shares that with a trainer."""

    def wake(self) -> None:
        pass

    def forget(self) -> None:
        """Drops what it has cached of earlier prompts and images, if it can."""

    def _call(self, calls: list[Call]) -> list[Reply]:
        raise NotImplementedError

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        generations = self._generate(requests, max_tokens, temperature)
        again = [i for i, r in enumerate(requests) if set(generations[i].ids[len(r.forced) :][:1]) & set(r.banned)]
        steered = self._past_the_ban([requests[index] for index in again], temperature)
        for index, generation in zip(again, self._generate(steered, max_tokens, temperature), strict=True):
            generations[index] = generation
        return generations

    def continuations(
        self, requests: Sequence[Request], max_tokens: int, temperature: float, end_ids: frozenset[int]
    ) -> list[Ids]:
        """Up to `max_tokens` after each request's forced tokens. `end_ids` end them too."""
        stops = {"stop_token_ids": sorted(self.prompter.end_ids | end_ids)}
        calls = [Call(r.prompt, r.forced, self._sampling(r, max_tokens, temperature, ()) | stops) for r in requests]
        return [tuple(reply.ids) for reply in self._checked(calls)]

    def _generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        """vLLM bypasses its prefix cache to score a prompt. So only skips and `score_only` are scored, once each."""
        calls, scored_by = [], dict[tuple[Prompt, Ids], int]()
        for index, request in enumerate(requests):
            room = 1 if request.score_only else max(1, max_tokens - len(request.forced))
            sampling = self._sampling(request, room, temperature, ())
            wanted = request.forced and (request.score_only or request.forced == self.prompter.forcing.skip)
            if wanted and scored_by.setdefault((request.prompt, request.forced), index) == index:
                sampling["prompt_logprobs"] = 0
            calls.append(Call(request.prompt, request.forced, sampling))
        replies, generations = self._checked(calls), []
        for index, (call, reply) in enumerate(zip(calls, replies, strict=True)):
            ids = (*reply.prompt_ids[len(call.prompt.ids) :], *reply.ids)[:max_tokens]
            truncated = not ids or ids[-1] not in self.prompter.end_ids
            scored = replies[scored_by.get((call.prompt, call.forced), index)]
            generations.append(Generation(ids, truncated, tuple(scored.prompt_log_probs), tuple(reply.log_probs)))
        return generations

    def _past_the_ban(self, requests: list[Request], temperature: float) -> list[Request]:
        """vLLM can bias a token at every position only. So the one after `forced` is drawn in a call of its own.

        That call bans the first `BIASED` tokens, which are the commonest. A rarer one that is drawn joins them.
        """
        refused = {index: request.banned[:BIASED] for index, request in enumerate(requests)}
        steered = list(requests)
        while refused:
            calls = [
                Call(requests[i].prompt, requests[i].forced, self._sampling(requests[i], 1, temperature, tokens))
                for i, tokens in refused.items()
            ]
            for index, reply in zip(list(refused), self._checked(calls), strict=True):
                request, token = requests[index], reply.ids[0]
                if token in refused[index]:
                    raise TonError("The engine ignores `logit_bias`, so it cannot force a thought. Use vLLM.")
                if token in request.banned:
                    refused[index] += (token,)
                else:
                    # With the same seed, the next token would be drawn with the same noise as this one.
                    steered[index] = replace(request, forced=(*request.forced, token), seed=seed_of(request.seed))
                    del refused[index]
        return steered

    def _sampling(self, request: Request, max_tokens: int, temperature: float, refused: Ids) -> dict[str, Any]:
        return {
            "seed": request.seed,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": request.cutoff.top_p,
            "top_k": request.cutoff.top_k,
            "min_p": request.cutoff.min_p,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sorted(self.prompter.end_ids),
            "logit_bias": dict.fromkeys((*self.prompter.never_sampled, *refused), -100),
        }

    def _message(self, call: Call) -> dict[str, Any]:
        """The call as JSON, for a process of ours that runs vLLM."""
        return {
            "ids": self._unexpanded(call),
            "images": list(map(str, call.prompt.images)),
            "scored_from": len(call.prompt.ids),
            "sampling": call.sampling,
        }

    def _unexpanded(self, call: Call) -> list[int]:
        """The prompt and the forced tokens, with one placeholder for each image, which vLLM expands."""
        return [*(self.prompter.encode(call.prompt.text) if call.prompt.images else call.prompt.ids), *call.forced]

    def _checked(self, calls: list[Call]) -> list[Reply]:
        replies = self._call(calls) if calls else []
        for call, reply in zip(calls, replies, strict=True):
            ours, theirs = call.prompt.ids, tuple(reply.prompt_ids)
            if (theirs[: len(ours)] if call.forced else theirs) != ours:
                raise TonError(
                    f"vLLM made {len(theirs) - len(call.forced)} tokens of a prompt that training sees as {len(ours)}, "
                    "or other tokens. Set the stage's `engine: transformers`, or start a server with this model and "
                    f"--mm-processor-kwargs '{json.dumps(self.prompter.image_options)}'"
                )
        return replies
