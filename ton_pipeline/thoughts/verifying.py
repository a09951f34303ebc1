"""Whether a model that is given a thought, and not the answer, reaches the answer."""

import functools

from ton_pipeline.answers.prompts import conclusion_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example
from ton_pipeline.models.context import answer_tokens
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Request


def leads_to_answer(engine: Engine, prompter: Prompter, scorer: Scorer, pairs: list[tuple[Example, str]]) -> list[bool]:
    examples = [example for example, _ in pairs]
    prompts = [prompter.prompt(e, functools.partial(conclusion_prompt, thought=thought)) for e, thought in pairs]
    replies = engine.generate([Request(prompt) for prompt in prompts], answer_tokens(prompter, examples), 0)
    return [
        not reply.truncated
        and scorer.score(e.kind, prompter.decode(reply.ids), e.answer, prompt.frame, e.question)[1].correct
        for e, prompt, reply in zip(examples, prompts, replies, strict=True)
    ]
