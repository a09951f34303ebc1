"""Asks a model that already thinks for its answer, where no rule finds one in its reply."""

from ton_pipeline.answers.agreement import asks_for_short_answer, short_answer
from ton_pipeline.engines.branching import continuations
from ton_pipeline.example import Example
from ton_pipeline.models.paragraphs import BOX_TOKENS, CUE, paragraphs_of
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Engine, Prompt, Request
from ton_pipeline.runtime.store.tables import Record


def elicit(engine: Engine, prompter: Prompter, records: list[tuple[Prompt, Record]]) -> None:
    """Adds `asked` to the record of each such completion, unless it was cut off."""

    def is_unclear(prompt: Prompt, record: Record) -> bool:
        reply = record["completion"].rpartition("</think>")[2]
        is_whole = not record["truncated"] and "<think>" not in reply
        return is_whole and short_answer(reply, prompt.message) is None

    unclear = [(prompt, record) for prompt, record in records if prompter.native and is_unclear(prompt, record)]
    if not unclear:
        return
    paragraphs, cue = paragraphs_of(prompter), prompter.encode("\n\n" + CUE)
    requests = [Request(prompt, forced=record["ids"][:-1] + cue) for prompt, record in unclear]
    boxes = continuations(engine, requests, BOX_TOKENS, 0, paragraphs.branching.end_ids)
    for (_, record), box in zip(unclear, boxes, strict=True):
        record["asked"] = paragraphs.answer_of(box)


def elicited_answer(record: Record, example: Example) -> str | None:
    """What the model said when it was asked, if the prompt has a short answer.

    A model fills the box even after an email. So without a gold, the prompt must not ask for prose, and the reply's
    last paragraph must hold the answer too.
    """
    answer: str | None = record.get("asked")
    if not answer or example.answer:
        return answer
    ending = record["completion"].rpartition("</think>")[2].strip().rpartition("\n\n")[2]
    return answer if asks_for_short_answer(example.question) and answer.casefold() in ending.casefold() else None
