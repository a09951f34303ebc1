"""Seeded properties of golds, hedges and table files."""

import csv
import io
import tempfile
from pathlib import Path

from hypothesis import assume, given
from hypothesis import strategies as st

from tests.helpers import ingest, save_pictures
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.choices import with_options
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.data.checks import prepare
from ton_pipeline.data.rows import Row
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project

SCORER = Scorer(Project(None))
PIECES = st.sampled_from([*"0123456789.,-/:()[]{}$%° \"'AB", "\\frac", "\\boxed{", "cm", "√", "²", "½", "or"])
JOINTS = [" or ", ", ", "; ", " and ", " ", "\n", " or maybe ", " (or ", " (", ", or perhaps ", " | ", " to ", "-"]


@given(st.one_of(st.text(min_size=1), st.lists(PIECES, min_size=1, max_size=8).map("".join)))
def test_every_gold_matches_itself(gold):
    prepare(row := Row([b""], "Q?", gold), Table(path=""))
    assume(not row.problem)
    for answer in filter(str.strip, accepted(row.answer)):
        for kind in {row.kind, "text", "choice"}:
            assert SCORER.match(kind, answer, row.answer).correct


def hedges(first, second):
    return [f"{a}{joint}{b}{')' * ('(' in joint)}" for joint in JOINTS for a, b in [(first, second), (second, first)]]


@given(
    st.lists(st.integers(0, 3) | st.integers(0, 999), min_size=2, max_size=2, unique=True),
    st.sampled_from(["", " cm", "%"]),
)
def test_two_numbers_never_score(numbers, unit):
    gold, other = (f"{number}{unit}" for number in numbers)
    assert [reply for reply in hedges(gold, other) if SCORER.match("number", reply, gold).correct] == []


@given(st.permutations(range(4)), st.sampled_from(["{0}", "({0})", "{0}.", "{0}. {1}", "{0}) {1}", "{1}"]), st.data())
def test_two_options_never_score(order, form, data):
    options = ["an oak", "elm", "12 m", "Ash tree"]
    question, letter = with_options("Which?", options), "ABCD"[order[0]]
    forms = form, data.draw(st.sampled_from([form, "{0}", "{1}"]))
    right, wrong = (each.format("ABCD"[n], options[n]) for each, n in zip(forms, order, strict=False))
    assert SCORER.match("choice", right, letter, question=question).correct
    for kind, gold in (("choice", letter), ("text", right)):
        assert [r for r in hedges(right, wrong) if SCORER.match(kind, r, gold, question=question).correct] == []


CELLS = st.lists(st.sampled_from([*"ab \"',;\t|\n", '""']), max_size=4).map("".join)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["all", "minimal", "none"]),
    st.booleans(),
)
def test_rows_in_equal_examples_and_rejects(pairs, separator, quoting, image_first):
    """Only a file without any quoting may be refused, and then by its line."""
    rows = [("image", "question", "answer"), ("0.png", "Q?", "a"), *(("0.png", *pair) for pair in pairs)]
    rows = [row if image_first else row[::-1] for row in rows]
    if quoting == "none":
        text = "".join(separator.join(c.replace("\n", "").replace(separator, "") for c in row) + "\n" for row in rows)
    else:
        style = csv.QUOTE_ALL if quoting == "all" else csv.QUOTE_MINIMAL
        csv.writer(out := io.StringIO(), delimiter=separator, quoting=style).writerows(rows)
        text = out.getvalue()
    with tempfile.TemporaryDirectory() as folder:
        save_pictures(Path(folder), 1)
        Path(folder, "t.csv").write_text(text, newline="")
        try:
            examples, rejects = ingest(Project(Path(folder)), path="t.csv", max_rejected=1)
        except TonError as error:
            assert quoting == "none" and " line " in str(error)
            return
    assert len(examples) + len(rejects) == len(rows) - 1
    if quoting != "none":
        whole = [
            (q.strip(), a.strip()) for q, a in [("Q?", "a"), *pairs] if q.strip() not in ("", '"', "''") and a.strip()
        ]
        assert sorted((each.question, each.answer) for each in examples) == sorted(whole)
