"""Requests about a reply's format, such as "think step by step", which would conflict with the pipeline's own.

A sentence is dropped only if it has no word but those that such requests are made of, so none of the task goes with it.
"""

import re

_SENTENCE = re.compile(r"\s*\S.*?(?:(?<!i\.e)[.!?](?=\s)|$)", re.MULTILINE)
_SWITCH = re.compile(r"^\s*/(?:no_?)?think\s|(?:^|\s)/(?:no_?)?think\s*$")
_FORMAT = re.compile(
    r"</?(?:think|answer)>|\\boxed(?!\{\w)|step[- ]by[- ]step|\bAnswer:[ \"'`]*[<$\[\"'`]"
    r"|(?:reasoning|thinking) process|after \W?####",
    re.IGNORECASE,
)
_WORDS = frozenset(
    """
    a about after ai alibaba always an and answer answers are as asks assistant at be before begin below between boxed
    by carefully cloud conversation created detailed e end enclose enclosed explain final finally finish first follow
    following follows form format give giving helpful here i in inside intelligent internal into is it its last let
    line make math mind monologue must of on out output own place please problem process provide provides put question
    quotes qwen reason reasoning remember reply respectively respond response responses s should show solution solve
    solves step steps strictly sure tag tags the then think thinking thinks this through to use user using value where
    with within without work write you your
    """.split()  # noqa: SIM905
)
# From these words on, R1-V, EasyR1 and verl word their requests freely, and may join them to the question's sentence.
_TRAINERS_REQUEST = re.compile(
    r"\s*(?:You FIRST think about the reasoning process|Let's think step by step and output the final answer"
    r"|(?:First,? )?output the thinking process in <think>)",
    re.IGNORECASE,
)
_PART_OF_REQUEST = re.compile(
    r"</?(?:think|answer)>|\\boxed|reasoning process|thinking process|step by step|final answer|\bformat\b",
    re.IGNORECASE,
)


def without_format_requests(question: str) -> str:
    """The question without a thinking switch such as `/no_think`, and without the requests at its start and its end."""
    if "think" in question:
        question = _SWITCH.sub("", question)
    if not _FORMAT.search(question):
        return question
    if found := _TRAINERS_REQUEST.search(question):
        rest = _SENTENCE.findall(question[found.start() :])
        question = question[: found.start()] + "".join(each for each in rest if not _PART_OF_REQUEST.search(each))
    task = [sentence for sentence in _SENTENCE.finditer(question) if not _has_no_task(sentence[0])]
    if not task:
        return question
    before, after = question[: task[0].start()], question[task[-1].end() :]
    start = len(before) if _FORMAT.search(before) else 0
    end = task[-1].end() if _FORMAT.search(after) else None
    return question[start:end]


def is_boilerplate(system_prompt: str) -> bool:
    """Whether a system prompt says only that the model is an assistant, or how to lay out thought and answer."""
    return _has_no_task(_SWITCH.sub("", system_prompt))


def _has_no_task(text: str) -> bool:
    return "?" not in text and _WORDS.issuperset(re.findall(r"[^\W_]+", text.lower()))
