import subprocess
import sys

import pytest

from ton_pipeline.answers import math_process
from ton_pipeline.answers.matching import matches

SAME = [
    ("1 + 2t + t^2", "(t+1)^2"),
    (r"\dfrac{a}{3}", "a/3"),
    ("5i - 2", "-2+5i"),
    ("(1+i)^2", "2i"),
    (r"\frac{1}{\sqrt2}", r"\frac{\sqrt{2}}{2}"),
    ("2(3)", "6"),
    ("20 - 3 = 17", "17"),
    (r"2\frac{1}{4}", "2.25"),
    ("3e8", r"3 \times 10^8"),
    (r"\log_2 8", "3"),
    ("5!", "120"),
    ("45000", r"45,\!000"),
    ("45 000", "45000"),
    ("7", "k = 7"),
    ("2y = 4x + 2", "y = 2x + 1"),
    (r"2 - \sqrt3, 2 + \sqrt3", r"2 \pm \sqrt{3}"),
    (r"\{9, 1\}", "1, 9"),
    (r"1 \le x < 5", "[1, 5)"),
    (r"(4, \infty) \cup (-\infty, 1)", r"(-\infty,1)\cup(4,\infty)"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    ("31_{7}", "31_7"),
]
DIFFERENT = [
    ("t^2 + 2t + 2", "(t+1)^2"),
    ("b/3", "a/3"),
    ("0.0000001", "0.0000002"),
    (r"1.6 \times 10^{-19}", r"3.2 \times 10^{-19}"),
    ("2^{80} + 1", "2^{80}"),
    ("0.333333", r"\frac{1}{3}"),
    ("3x - y = 7", "7"),
    ("j = 7", "k = 7"),
    ("45", r"45,\!000"),
    ("11/2", "1 1/2"),
    ("5 (1)", "5"),
    ("(2, 1)", "(1, 2)"),
    ("31_8", "31_7"),
    ("556-1235", "555-1234"),
    ("act", "cat"),
]


@pytest.mark.parametrize(("answer", "gold"), SAME)
def test_equal_mathematics(answer, gold):
    assert matches("number", answer, gold, "")


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_other_mathematics(answer, gold):
    assert not matches("number", answer, gold, "") and not matches("text", answer, gold, "")


@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9^9}}",
        "9**9**9**9",
        "10^{99999999}",
        "1e999999999",
        "(99!)!",
        "99999999!",
        "(" * 90 + "1" + ")" * 90,
        "1+" * 5000 + "1",
        r"\operatorname{ones}(99999, 99999)",
        "__import__('os').getpid()",
    ],
)
def test_a_hostile_answer_never_reaches_the_library(answer, monkeypatch):
    monkeypatch.setattr(math_process, "compare", lambda *_: pytest.fail("it was handed on"))
    assert not matches("number", answer, "x + 1", "") and not matches("number", answer, r"\sqrt{2}", "")


def test_the_library_evaluates_no_text_and_is_not_imported_before_it_is_needed():
    program = r"""
import sys
from ton_pipeline.answers import agreement, grading, math_process
assert agreement.same_answer("0.5", "1/2", "") and "sympy" not in sys.modules
math_process.forbid_evaluation()
import sympy
evaluated = []
sympy.parsing.sympy_parser.eval_expr = lambda code, *_: evaluated.append(code)
assert math_process._strict(r"2.5 * \sqrt{4}", "5") and math_process._paper("So it is 3 + 1/2.", "3.5")
assert not evaluated, evaluated
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("answer", "gold", "question", "same"),
    [
        ("Sept. 5, 2019", "5 September 2019", "", True),
        ("3/4/2021", "03/04/2021", "", True),
        ("04/03/2021", "03/04/2021", "", False),
        ("25/03/2021", "March 25, 2021", "", True),
        ("03/04/2021", "March 4, 2021", "", False),
        ("03/04/2021", "March 4, 2021", "Give it as MM/DD/YYYY.", True),
        ("03/04/2021", "March 4, 2021", "Today is 28/02/2021.", False),
        ("03/04/2021", "3 April 2021", "Today is 28/02/2021.", True),
        ("September 5", "5 September 2019", "", False),
        ("7 pm", "19:00", "", True),
        ("7:30 PM", "7:30", "", True),
        ("7:30 PM", "07:30", "", False),
    ],
)
def test_dates_and_times(answer, gold, question, same):
    assert matches("text", answer, gold, question) == same
