"""Generates and reads the replies to prompts, in any mode and on any engine."""

from collections.abc import Sequence
from dataclasses import replace

from ton_pipeline.answers import scoring
from ton_pipeline.answers.agreement import short_answer
from ton_pipeline.engines.completions import evaluation_request, steering
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Generation, Request
from ton_pipeline.serving.options import Options
from ton_pipeline.serving.predicting import Reply
from ton_pipeline.serving.prompting import Asked
from ton_pipeline.serving.settings import ExportSettings

LEAST_TEMPERATURE = 0.01
"""Below it decoding is greedy, because a division by almost nothing overflows the logits."""


class Answerer:
    def __init__(self, settings: ExportSettings, prompter: Prompter, engine: Engine) -> None:
        self._settings, self._prompter, self._engine = settings, prompter, engine
        self._forcing = prompter.forcing

    def replies(self, asked: Sequence[Asked], options: Options, *, score_skips: bool = True) -> list[Reply]:
        """`options` are those of `Options.for_export`.

        `p_skip` comes from the start of a forced skip. Without `score_skips`, only `skip` and `dial` make one.
        """
        if (mode := options.mode) in ("skip", "dial"):
            skips = generations = self._generate([self._request(each, "skip", options) for each in asked], options)
        else:
            scored = [replace(self._request(each, "skip", options), score_only=True) for each in asked if score_skips]
            made = self._generate([*scored, *(self._request(each, mode, options) for each in asked)], options)
            skips, generations = made[: len(scored)], made[len(scored) :]
        p_skips = [self._forcing.p_skip(skip.forced_log_probs) for skip in skips]
        if options.threshold is not None:
            hard = [index for index, p_skip in enumerate(p_skips) if p_skip <= options.threshold]
            thoughts = self._generate([self._request(asked[index], "think", options) for index in hard], options)
            for index, thought in zip(hard, thoughts, strict=True):
                generations[index] = thought
        return [
            self._read(each, generation, p_skips[index] if p_skips else None)
            for index, (each, generation) in enumerate(zip(asked, generations, strict=True))
        ]

    def _request(self, asked: Asked, mode: str, options: Options) -> Request:
        """With the seed of the evaluation, a question gets the random draws that it got there."""
        forced, banned = steering(self._prompter, mode, untrained=self._settings.own_style)
        if not asked.may_think and mode != "think":  # the prompt holds the skip
            forced = ()
        request = evaluation_request(self._prompter, asked.prompt, forced, banned, options.seed)
        given = options.model_dump(include={"top_k", "top_p", "min_p"}, exclude_none=True)
        # Some clients write -1 for no `top_k`.
        return replace(request, cutoff=replace(request.cutoff, **{name: max(n, 0) for name, n in given.items()}))

    def _generate(self, requests: list[Request], options: Options) -> list[Generation]:
        """A forced skip is scored whole, however low the limit."""
        limit = options.max_tokens or self._settings.max_tokens
        temperature = self._prompter.temperature if options.temperature is None else options.temperature
        temperature = temperature if temperature >= LEAST_TEMPERATURE else 0
        made = self._engine.generate(requests, max(limit, len(self._forcing.skip)), temperature) if requests else []
        return [replace(each, ids=each.ids[:limit], truncated=each.truncated or len(each.ids) > limit) for each in made]

    def _read(self, asked: Asked, generation: Generation, p_skip: float | None) -> Reply:
        text = self._prompter.decode(generation.ids)
        read = scoring.read(text, asked.kind or "text", native=self._settings.native, question=asked.question)
        answer = read.answer if asked.kind else short_answer(text, asked.question)
        if generation.truncated and "</answer>" not in text:  # nothing shows that the answer is whole
            answer = None
        return Reply(
            answer=answer,
            thought=read.thought and read.thought.strip(),
            skipped=read.skipped or not (asked.may_think or read.thought),
            p_skip=p_skip,
            completion=read.text,
            tokens=len(generation.ids),
            frame=asked.prompt.frame,
            kind=asked.kind,
            content=self._content(read.text, answer, truncated=generation.truncated),
            truncated=generation.truncated,
        )

    def _content(self, completion: str, answer: str | None, *, truncated: bool) -> str | None:
        """A model that already thought replies in words of its own, which are passed on as far as they go."""
        _, closed, after = completion.partition("</think>")
        reply = after if closed else "" if "<think>" in completion else completion
        if self._settings.own_style or (self._settings.native and not truncated and "<answer>" not in reply):
            return reply.strip() or None
        return answer
