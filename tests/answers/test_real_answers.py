import itertools
import json

import pytest

from tests.helpers import DATA, needs_data, ton
from ton_pipeline.answers.numbers import has_value, match_number
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.project import Project

pytestmark = needs_data


def lines(name):
    return [json.loads(line) for line in (DATA / "r1v" / name).read_text().splitlines()]


def scored(project, name, *flags):
    output = ton(project, "score", DATA / "r1v" / name, "--kind", "number", *flags).stdout
    return [json.loads(line)["correct"] for line in output.splitlines()]


def test_every_geoqa_answer_matches_itself_and_nearly_all_by_value():
    golds = [line["ground_truth"] for line in lines("geoqa_test_prompts.jsonl")]
    assert len(golds) == 754
    assert all(match_number(gold, gold) for gold in golds)
    assert sum(map(has_value, golds)) >= 745


def test_every_geometry3k_answer_matches_itself_and_no_distractor_of_another_value():
    problems = [json.loads(file.read_text()) for file in DATA.glob("geometry3k/*/*/data.json")]
    assert len(problems) == 901
    for problem in problems:
        right = "ABCD".index(problem["answer"])
        gold, value = problem["choices"][right], problem["precise_value"][right]
        assert match_number(gold, gold)
        for choice, other in zip(problem["choices"], problem["precise_value"], strict=True):
            assert not match_number(choice, gold) or other == pytest.approx(value), (problem["id"], choice, gold)


def test_math500_solutions_earn_their_own_gold_and_no_other():
    rows = [json.loads(line) for line in (DATA / "math500" / "test.jsonl").read_text().splitlines()]
    scorer = Scorer(Project(None), native=True)

    def is_right(row, gold):
        kind = "number" if has_value(gold) else "text"
        return scorer.score(kind, row["solution"], gold, question=row["problem"])[1].correct

    assert [row["answer"] for row in rows if not is_right(row, row["answer"])] == []
    others = [(row, after["answer"]) for row, after in itertools.pairwise(rows) if after["answer"] != row["answer"]]
    assert [(row["answer"], gold) for row, gold in others if is_right(row, gold)] == [("5", "x=5")]  # one value


def test_the_superclevr_outputs_score_as_published(project):
    assert sum(scored(project, "superclevr_qwen2vl_2b_outputs.jsonl")) == 96


def test_paper_style_equals_the_published_verdict_on_every_geoqa_output(project):
    name = "geoqa_qwen2vl_7b_outputs.jsonl"
    assert scored(project, name, "--paper") == [line["published_correct"] for line in lines(name)]
