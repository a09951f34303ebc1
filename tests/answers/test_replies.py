import json

import pytest

from tests.answers.replies import EGGS, RIGHT, WRONG
from tests.helpers import ton
from ton_pipeline.answers.rewards import Reward
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example
from ton_pipeline.project import Project

THOUGHT = "<think>\nPerhaps \\boxed{1}. No, the answer is 2.\n</think>\n\n"


def misgraded(cases, want):
    scorers = [Scorer(Project(None), native=native) for native in (True, False)]
    return [
        (reply, completion.answer)
        for (kind, question, gold), replies in cases.items()
        for reply in replies
        for completion, match in {scorer.score(kind, THOUGHT + reply, gold, question=question) for scorer in scorers}
        if match.correct != want
    ]


def test_a_right_reply_is_right_however_it_is_put():
    assert misgraded(RIGHT, True) == []


def test_a_wrong_reply_and_a_hedge_earn_nothing():
    assert misgraded(WRONG, False) == []


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("It may be 45.\n</think>\n54", True),
        ("[THINK]45?[/THINK]54", True),
        ("<|begin_of_thought|>45<|end_of_thought|><|begin_of_solution|>54<|end_of_solution|>", True),
        ("<think>\\boxed{54}</think>45", False),
        ("<think>It is \\boxed{54}. Let me check. It is", False),
    ],
)
def test_the_thought_never_counts(text, correct):
    assert Scorer(Project(None), native=True).score("number", text, "54")[1].correct == correct


@pytest.mark.parametrize("piece", ["\\boxed{", "<answer>", "answer: ", "**a ", "$1 ", "1 ", "(", "{\n", "not ", "\\["])
@pytest.mark.parametrize("kind", ["number", "choice", "text"])
def test_an_endless_repetition_is_read_and_is_wrong(kind, piece):
    assert not Scorer(Project(None), native=True).score(kind, THOUGHT + piece * 100_000, "7")[1].correct


def test_the_command_and_the_reward_grade_as_the_evaluation_does(project):
    key = ("number", EGGS, "54")
    replies = {THOUGHT + reply: reply in RIGHT[key] for reply in RIGHT[key] + WRONG[key] if "<answer>" not in reply}
    lines = [json.dumps({"completion": reply, "answer": "54", "question": EGGS}) for reply in replies]
    (project.root / "replies.jsonl").write_text("\n".join(lines))
    printed = list(map(json.loads, ton(project, "score", "replies.jsonl", "--kind", "number").stdout.splitlines()))
    assert [line["correct"] for line in printed] == list(replies.values())
    assert printed[0]["format_ok"]

    reward, example = Reward(Scorer(project, native=True)), Example("e", "train", (), EGGS, "54", "number")
    assert {reply: reward(example, reply, (1, 1))["correct"] for reply in replies} == replies


def test_the_command_takes_the_order_of_day_and_month_from_its_file(project):
    pairs = [("25/12/2020", "25/12/2020"), ("3 April 2021", "03/04/2021"), ("March 4, 2021", "03/04/2021")]
    (project.root / "dates.jsonl").write_text("\n".join(json.dumps({"completion": c, "answer": a}) for c, a in pairs))
    printed = ton(project, "score", "dates.jsonl", "--kind", "text").stdout.splitlines()
    assert [json.loads(line)["correct"] for line in printed] == [True, True, False]
