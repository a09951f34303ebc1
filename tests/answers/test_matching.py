from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import SKIP
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.paper_style import PaperScorer
from ton_pipeline.answers.points import UNIT
from ton_pipeline.answers.scoring import Match, Scorer
from ton_pipeline.project import Project

SCORER = Scorer(Project(None))
CLICK = '{"action": "click", "point": [0.6, 0.2]}'
SAME = {
    "number": [
        (r"$\sqrt{12}$", r"$2\sqrt{3}$"),
        ("40", "40°"),
        (r"40^{\circ}", "40 degrees"),
        (r"2\sqrt 3", "2√{3}"),
        (r"4\pi \text{ cm}", "4πcm"),
        ("0.5", r"\frac{1}{2}"),
        ("1 1/2", "1.5"),
        ("12 m", "12米"),
        ("6 cm²", "6cm^{2}"),
        ("x = 5", "5"),
        (r"\boxed{7}", "7"),
        ("Three.", "3"),
        ("1,200", "1200"),
        ("-1", "- 1"),
        ("1.1", "1.10"),
        ("2½", "2.5"),
        ("４２", "42"),
        ("7×10⁻²", "0.07"),
        ("0.2", "20%"),
        ("(1, 0.25)", r"(1,\frac{1}{4})"),
        ("(3, 200)", "(3,200)"),
        ("5 to 9", "5-9"),
        ("6:15", "06:15:00"),
        ("4 dollars", "$4.00"),
        ("-$3", "-3"),
        (r"$\$8$", "USD 8"),
        ("9 V", "9"),
        ("forty-two", "42"),
        ("1.5 million", "1500000"),
        ("The answer is 8.", "8"),
        ("two", '["2", "3"]'),
    ],
    "text": [("Yes.", "yes"), (" New  York", "new york"), ("NA", "NA")],
    "choice": [
        ("B", "B"),
        ("(b)", "B"),
        ("B. 40°", "B"),
        ("scratch", "Scratch"),
        (r"\boxed{\text{D}}", "D"),
        ("**D**", "D"),
        ("D. A red kite", "D"),
        ("B. Vitamin C", "B"),
        ("D and B", "B, D"),
    ],
    "point": [
        ("[0.5, 0.5]", "[0.55, 0.55]"),
        ("(0.11, 0.9)", "[0.1, 0.8, 0.2, 1]"),
        ('{"point_2d": [0.5, 0.5]}', "[0.5, 0.5]"),
        ("(0.4,0.4),(0.6,0.6)", "[0.5, 0.5]"),
        ("[0.9, 0.9]", '["[0, 0, 0.2, 0.2]", "[0.8, 0.8, 1, 1]"]'),
    ],
}
DIFFERENT = {
    "number": [
        ("2", r"2\sqrt{3}"),
        (r"2\sqrt{5}", r"2\sqrt{3}"),
        ("2√5", "2√3"),
        ("4", "4π"),
        ("5x-y=7", "x+2y=7"),
        ("$3:10$", "$9:30$"),
        ("6 or 7", "7"),
        ("6, 7", "7"),
        ("5 m", "5cm"),
        ("25", "2.5"),
        ("3.14", "π"),
        ("1/0", "1"),
        ("3200", "(3,200)"),
        ("[1, 2)", "[1, 2]"),
        ("1-5", "5-9"),
        ("2020-03-05", "2020-05-03"),
        ("£4", "$4"),
        ("0.2%", "20%"),
        ("9a", "9"),
        ("±2", "2"),
        ("9^{9^{9^9}}", "1"),
        ("(" * 150 + "1", "1"),
        ("12345678901234567891", "12345678901234567890"),
    ],
    "text": [("no", "yes"), ("yes or no", "yes"), ("7", "007")],
    "choice": [
        ("A", "B"),
        ("B or C", "B"),
        ("B) 4 C) 5", "B"),
        ("A. D.", "A"),
        ("S. mutans", "S. aureus"),
        ("B", "B, D"),
        ("B. or maybe A", "B"),
    ],
    "point": [("[0.2, 0.8]", "[0.8, 0.2]"), ("[0.21, 0.9]", "[0.1, 0.8, 0.2, 1]"), ("[1.05, 1]", "[1, 1]")],
}


@pytest.mark.parametrize(("kind", "answer", "gold"), [(k, *pair) for k, pairs in SAME.items() for pair in pairs])
def test_equal_answers_match(kind, answer, gold):
    assert SCORER.match(kind, answer, gold) == Match(True, 1.0)


@pytest.mark.parametrize(("kind", "answer", "gold"), [(k, *pair) for k, pairs in DIFFERENT.items() for pair in pairs])
def test_other_answers_do_not(kind, answer, gold):
    assert SCORER.match(kind, answer, gold) == Match(False, 0.0)


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ('{"action": "click", "point": [0.65, 0.25]}', CLICK, Match(True, 2, True)),
        ('{"action": "click", "point": [0.2, 0.6]}', CLICK, Match(False, 1, True)),
        ("{'action': 'CLICK', 'value': None, 'position': [0.2, 0.6]}", CLICK, Match(True, 2, True)),
        ('{"action": "home"}', CLICK, Match(False, 0, False)),
        ("{'action': 'SCROLL UP'}", '{"action": "scroll", "direction": "up"}', Match(True, 1, True)),
        ("{'action': 'SCROLL DOWN'}", '{"action": "scroll", "direction": "up"}', Match(False, 0, False)),
        ("{'action': 'STATUS_TASK_COMPLETE'}", '{"action": "complete"}', Match(True, 1, True)),
        ("{'action': 'STATUS TASK COMPLETE'}", '{"action": "complete"}', Match(True, 1, True)),
        ("{'action': 'TYPE', 'value': 'Red  shoes'}", '{"action": "type", "text": "red shoes"}', Match(True, 1, True)),
        ('{"action": "type", "text": ""}', '{"action": "type", "text": "red shoes"}', Match(False, 0, True)),
    ],
)
def test_actions_in_our_format_and_the_authors(answer, gold, expected):
    for tag in ("answer", "action"):
        completion, match = SCORER.score("action", f"{SKIP}<{tag}>{answer}</{tag}>", gold)
        assert (completion.skipped, match) == (True, expected)


def test_the_question_says_what_a_word_stands_for():
    replies = {"5 red plums": True, "5 dozen": False, "5 or six": False, "6 plums": False}
    assert {
        r: SCORER.match("number", r, "5", question="How many red plums, five or six?").correct for r in replies
    } == replies
    replies = {"fig": True, "B (fig)": True, "B. plum": False, "plum": False}
    assert {r: SCORER.match("choice", r, "B", question="Which?\nA. plum\nB. fig").correct for r in replies} == replies


def test_an_action_is_never_run(tmp_path):
    assert not SCORER.match("action", f"open({str(tmp_path / 'made')!r}, 'w')", CLICK).correct
    assert not list(tmp_path.iterdir())


def test_both_scorers_work_in_a_thread_and_give_up_on_an_endless_sum():
    def score():
        paper = PaperScorer()
        pairs = [("0.5", r"$\frac{1}{2}$"), ("$9^{9^{9^9}}$", "2"), ("so it is 6 or 7", "7")]
        strict = [SCORER.match("number", *pair) for pair in pairs]
        loose = [paper.correct("number", read_completion(a), gold, UNIT, Match()) for a, gold in pairs]
        return [match.correct for match in strict], loose, paper.timeouts

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score).result() == ([True, False, False], [True, False, True], 1)
