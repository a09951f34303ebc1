"""Compares a model's answers with each other, where there is no gold and so no kind of answer."""

from ton_pipeline.answers.choices import match_choice, options_in
from ton_pipeline.answers.native import answer_in
from ton_pipeline.answers.numbers import match_number
from ton_pipeline.answers.text import match_text


def short_answer(reply: str, question: str) -> str | None:
    """The reply's final answer. None where it has no short one, as an email has not."""
    answer = answer_in(reply.rpartition("</think>")[2])
    return answer if answer and len(answer.split()) <= 5 else None


def same_answer(one: str, other: str, question: str) -> bool:
    """Whether two short answers mean the same. An empty one equals nothing."""
    options = options_in(question)
    if options and (match_choice(one, other, options) or match_choice(other, one, options)):
        return True
    return match_text(one, other) or match_number(one, other) or match_number(other, one)
