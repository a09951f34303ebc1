"""The base class of the vLLM engines. A group is one request, and a mode is forced through the prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ton_pipeline.errors import TonError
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
    choices: list[tuple[list[int], list[float]]]
    """Each completion's tokens and their log-probabilities."""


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

    def _generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        calls = []
        for _, alike in groupby(requests, lambda r: (r.prompt, r.forced, r.banned) if temperature else object()):
            first, *others = alike
            room = 1 if first.score_only else max(1, max_tokens - len(first.forced))
            sampling = self._sampling(first, room, temperature, ())
            scored = {"prompt_logprobs": 0} if first.forced and not first.banned else {}
            calls.append(Call(first.prompt, first.forced, sampling | scored | {"n": 1 + len(others)}))
        generations = []
        for call, reply in zip(calls, self._checked(calls), strict=True):
            for tokens, log_probs in reply.choices:
                ids = (*reply.prompt_ids[len(call.prompt.ids) :], *tokens)[:max_tokens]
                truncated = not ids or ids[-1] not in self.prompter.end_ids
                generations.append(Generation(ids, truncated, tuple(reply.prompt_log_probs), tuple(log_probs)))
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
                request, token = requests[index], reply.choices[0][0][0]
                if token in refused[index]:
                    raise TonError("The engine ignores `logit_bias`, so it cannot force a thought. Use vLLM.")
                if token in request.banned:
                    refused[index] += (token,)
                else:
                    steered[index] = replace(request, forced=(*request.forced, token))
                    del refused[index]
        return steered

    def _sampling(self, request: Request, max_tokens: int, temperature: float, refused: Ids) -> dict[str, Any]:
        return {
            "n": 1,
            "seed": request.seed,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sorted(self.prompter.end_ids),
            "logit_bias": dict.fromkeys((*self.prompter.never_sampled, *refused), -100),
        }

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
