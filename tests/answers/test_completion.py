import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import SKIP
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.scoring import KINDS, Scorer
from ton_pipeline.project import Project

SCORER = Scorer(Project(None))


@pytest.mark.parametrize(
    ("text", "gold", "format_ok", "skipped", "correct"),
    [
        ("<think>\nrow one: 3\nrow two: 1\n</think>\n<answer>\n4\n</answer>\n", "4", True, False, True),
        (f" {SKIP}<answer>4</answer>", "4", True, True, True),
        ("<think></think><answer>4</answer>", "4", True, True, True),
        (f"{SKIP}<answer>4</answer><answer>5</answer>", "5", False, False, False),
        (f"{SKIP}<answer>5</answer><answer>5</answer>", "5", False, False, False),
        (f"{SKIP} let me count: 2 and 3 <answer>5</answer>", "5", False, False, True),
        (f"{SKIP}<answer>5</answer> because 2 + 3", "5", False, False, True),
        (f"{SKIP}<answer>6 or 7</answer>", "7", True, True, False),
        ("<think>maybe 7</think><answer></answer>", "7", True, False, False),
        ("<think>so <answer>7</answer></think>", "7", False, False, False),
        ("<think>The left", "7", False, False, False),
        (SKIP, "7", False, False, False),
        ("3", "3", False, False, True),
        ("There are 3 of them.", "3", False, False, True),
        (f"{SKIP}3", "3", False, False, True),
    ],
)
def test_format_skip_and_correctness_are_scored_apart(text, gold, format_ok, skipped, correct):
    completion, match = SCORER.score("number", text, gold)
    assert (completion.format_ok, completion.skipped, match.correct) == (format_ok, skipped, correct)


def test_a_bare_answer_earns_nothing_in_training():
    assert SCORER.score("number", "3", "3", bare_answers=False)[1].outcome == 0


PIECES = ["<think>", "</think>", "<answer>", "</answer>", "<action>", "3", " ", "\n", "\\frac", "{", "}", "[", "^", "√"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join), st.sampled_from(KINDS))
def test_any_text_gets_a_score(text, kind):
    completion, match = SCORER.score(kind, text, "3")
    assert completion.format_ok or not completion.skipped
    assert match.correct == (match.outcome >= 1)


def test_a_flood_of_tags_is_malformed():
    assert not read_completion("<think>" * 200_000).format_ok
