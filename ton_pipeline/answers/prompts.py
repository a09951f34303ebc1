"""What the model is asked. SFT, GRPO and evaluation all take their wording from here."""

from collections.abc import Callable

from ton_pipeline.answers.points import UNIT, Frame
from ton_pipeline.answers.scoring import answer_in_frame
from ton_pipeline.example import Example
from ton_pipeline.plugins import is_plugin, load_plugin
from ton_pipeline.project import Project

Template = Callable[[Example, Frame], str]

BE_BRIEF = "Be brief. Think only as much as you need to."
"""The cheapest way to shorten thoughts, which the report compares with."""

_NOUNS = {"number": "the number", "choice": "your choice", "point": "the point", "action": "the action"}
_ACTIONS = (
    'An action is one JSON object: {"action": "click", "point": [x, y]}, {"action": "type", "text": "..."}, '
    '{"action": "scroll", "direction": "up"} with the way the finger moves (up, down, left or right), '
    'or {"action": "..."} with back, home, enter, complete or impossible.'
)


def think_prompt(example: Example, frame: Frame) -> str:
    """The prompt of TON and of vanilla GRPO alike: nothing tells the model that it may skip."""
    return f"{_task(example, frame)}\nReason in <think> tags, then give {_noun(example)} in <answer> tags."


def hybrid_prompt(example: Example, frame: Frame) -> str:
    return (
        f"{_task(example, frame)}\nIf this is easy, save effort and leave the thought empty: <think>\n\n</think>. "
        f"If it is hard, reason in <think> tags. Then give {_noun(example)} in <answer> tags."
    )


def direct_prompt(example: Example, frame: Frame) -> str:
    return f"{_task(example, frame)}\nReply with {_noun(example)} only."


def verbatim_prompt(example: Example, frame: Frame) -> str:
    return example.question


def native_hybrid_prompt(example: Example, frame: Frame) -> str:
    return f"{_task(example, frame)}\nIf this is easy, do not think. Reply with {_noun(example)} only."


FOR_NATIVE_BLOCKS: dict[Template, Template] = {think_prompt: direct_prompt, hybrid_prompt: native_hybrid_prompt}


def reverse_thinking_prompt(example: Example, frame: Frame) -> str:
    """The only prompt that holds the gold answer. Without the opening words, a small model replies with a number."""
    answer = answer_in_frame(example.kind, example.answer, frame)
    return (
        f"Question: {_task(example, frame)}\nAnswer: {answer}\n"
        'Write the reasoning that leads to this answer in a few short sentences. Start with "I see".'
    )


def conclusion_prompt(example: Example, frame: Frame, thought: str) -> str:
    return f"{_task(example, frame)}\nReasoning: {thought}\nBy that reasoning, reply with {_noun(example)} only."


def template(project: Project, name: str) -> Template:
    if is_plugin(name):
        own = load_plugin(project, name)
        return lambda example, _: str(own(example))
    built_in = {"think": think_prompt, "hybrid": hybrid_prompt, "verbatim": verbatim_prompt}
    return (built_in | {"reverse": reverse_thinking_prompt})[name]


def _noun(example: Example) -> str:
    return _NOUNS.get(example.kind, "the answer")


def _task(example: Example, frame: Frame) -> str:
    width, height = ("1", "1") if frame == UNIT else (f"{frame[0]:.0f}", f"{frame[1]:.0f}")
    points = f"A point is [x, y], from [0, 0] at the top left to [{width}, {height}] at the bottom right."
    notes = {"point": [points], "action": [_ACTIONS, points]}
    return "\n".join([example.question, *notes.get(example.kind, [])])
