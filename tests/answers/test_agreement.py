import pytest

from ton_pipeline.answers.agreement import same_answer, short_answer
from ton_pipeline.answers.grading import grade
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example
from ton_pipeline.project import Project

SUM, FRUIT = "How much is 8 pens at $3 each?", "Which is a fruit?\n(A) leek\n(B) plum"
EMAIL = "Write an email that moves our meeting."
LETTER = "Subject: New time\n\nDear team,\n\nOur meeting moves to **3 pm** on Friday.\n\nBest regards,\nThe office"


@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        (SUM, "<think>8 × 3</think>The 8 pens cost **$24**.", "$24"),
        (SUM, "8 × 3 = 24\n\nFinal answer: 24", "24"),
        (SUM, "\\boxed{24} or \\boxed{11}", "24 or 11"),
        (SUM, "Multiply the count by the price.", None),
        (SUM, "<think>It is 24", None),
        (FRUIT, "A leek is a vegetable, so it is (B).", "B"),
        ("Is a plum a fruit?", "Yes, it grows from a flower and holds a seed.", "Yes"),
        ("Who wrote Emma?", "Emma was written by **Jane Austen** in 1815.", "Jane Austen"),
        (EMAIL, LETTER, None),
        ("Explain tides.", "The Moon pulls on the sea.\n\nSo most coasts have 2 tides a day.", None),
        ("My talk is tomorrow and I am nervous.", "That is natural. " * 12 + "\n\nYou can do it. Good luck!", None),
        ("Any tips for sleep?", "Keep a routine. " * 12 + "\n\nAbove all, aim for 8 hours in a dark room.", None),
    ],
)
def test_only_a_short_answer_is_one(question, reply, answer):
    assert short_answer(reply, question) == answer


@pytest.mark.parametrize(
    ("question", "one", "other", "same"),
    [
        (SUM, "$24.00", "24", True),
        (SUM, "24", "24 or 11", False),
        (SUM, "", "", False),
        (FRUIT, "(B)", "plum", True),
        (FRUIT, "A", "B", False),
        ("Is it?", "Yes.", "true", True),
        ("Who?", "Jane Austen", "jane austen", True),
        ("Which word?", "cat", "act", False),
    ],
)
def test_two_answers_agree_by_their_meaning(question, one, other, same):
    assert same_answer(one, other, question) == same_answer(other, one, question) == same


@pytest.mark.parametrize(
    ("question", "gold", "reply", "stored", "expected"),
    [
        (SUM, "", "It is $24.", {"stopped": True}, (None, "$24", False, True)),
        (EMAIL, "", LETTER, {}, (None, None, False, False)),
        (SUM, "24", "Just multiply.", {"elicited_answer": "24"}, (True, "24", True, False)),
        (SUM, "24", "Just multiply.", {"elicited_answer": "11"}, (False, "11", True, False)),
        (SUM, "24", "It is 24", {"truncated": True, "elicited_answer": "24"}, (False, None, False, False)),
    ],
)
def test_an_evaluation_grades_rows_with_no_gold_and_answers_that_were_asked_for(
    question, gold, reply, stored, expected
):
    record = {
        "example_id": "e",
        "completion": f"<think>So.</think>{reply}",
        "frame": [1, 1],
        "truncated": False,
    } | stored
    examples = {"e": Example("e", "test", (), question, gold, "text")}
    grade([record], examples, Scorer(Project(None), native=True), lambda done: None)
    assert tuple(record[name] for name in ("correct", "predicted_answer", "elicited", "stopped")) == expected
