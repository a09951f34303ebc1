"""Verdicts on examples that training saw, that have no gold, or that have no short answer. The replies are scripted."""

import pytest

from tests.helpers import plan, run, sql, write_csv, write_experiment
from tests.results.scripted import ARMS, replies, script, text_of
from ton_pipeline.answers.completion import SKIP, write_completion
from ton_pipeline.cli.export import show_report
from ton_pipeline.cli.summary import summary
from ton_pipeline.runtime.inventory import Inventory

EMAIL = "Dear all, the meeting has moved to the small room, and we start later than usual. " * 3
HEADLINE = "select measure, n, accuracy, agreement, verdict, left_out from verdicts where is_headline"


@pytest.fixture
def report(project, tiny, monkeypatch):
    """A function from the test rows' golds and the scripts to the text of the report and of the run's summary."""

    def of(golds, reply, baseline, trained=("Another 999?",)):
        script(monkeypatch, reply, baseline)
        rows = [(f"Row {n}?", gold, "test") for n, gold in enumerate(golds)] + [(each, 1, "train") for each in trained]
        write_csv(project.root / "t.csv", [("question", "answer", "split"), *rows])
        dataset = {"path": "t.csv", "golds": "optional"}
        keys = {"sft": None, "grpo": None, "evaluate": {"timed": 0, "direct": False}, "report": {"baseline": "told"}}
        write_experiment(project, {"model": str(tiny("llama")), "dataset": dataset, "arms": ARMS, **keys})
        run(project)
        show_report(project, "exp")
        return text_of(project), " ".join(summary(Inventory(plan(project)), "exp"))

    return of


def answering(answer, skips=lambda n: True):
    return lambda n, mode: write_completion(SKIP if mode != "think" and skips(n) else "It is a long one.", answer(n))


def test_examples_that_training_saw_are_left_out_of_the_verdict_and_of_every_figure(report, project):
    """The model is right only where it was trained, and the baseline only elsewhere."""
    own, baseline = replies(lambda n, mode: n >= 100), replies(lambda n, mode: n < 100)
    for text in report([1] * 130, own, baseline, trained=[f"ROW  {n}?" for n in range(100)]):
        assert "Do not ship it: it loses" in text and "leaves out 100 examples that training also saw" in text
        assert "30 test examples" in text
    assert sql(project, HEADLINE) == [("accuracy", 30, 0, None, "fail", 100)]
    for view in ("skip_stats", "arm_stats", "routing_stats"):
        assert sql(project, f"select distinct n, accuracy from {view} where arm = 'ton'") == [(30, 0)]
    assert sql(project, "select count(distinct example_id) from predictions") == [(130,)]


def test_there_is_no_verdict_where_training_saw_every_example(report, project):
    for text in report([1] * 80, replies(), replies(), trained=[f"ROW  {n}?" for n in range(80)]):
        assert "which it was fitted on" in text and "Ship it" not in text and "not been trained on" not in text
    assert sql(project, "from verdicts") == []


def test_with_few_golds_the_verdict_stands_on_agreement_and_says_so(report, project):
    """Ten rows have a gold, and ten no short answer. The model spells its answers otherwise, and changes one."""
    baseline = answering(lambda n: EMAIL if n >= 200 else "1")
    own = answering(lambda n: EMAIL if n >= 200 else "2" if n == 50 else "1.0", skips=lambda n: n < 200)
    page, said = report([1] * 9 + [7] + [""] * 200, own, baseline)
    for text in (page, said):
        assert "Ship it: it keeps its answers on" in text and "and not on accuracy, because 10 golds would be" in text
        assert "no short answer to compare on 10 prompts (5%), and ton cut its thought on 0 of them" in text
    assert "agrees with the baseline on 99.5% of the short answers and is right on 90.0% of the 10 with a gold" in said
    assert "Agreement 99.5%" in page and "Right answers 90.0% baseline 90.0%, on 10 golds" in page
    assert "wrong on 1 of the 10 questions that have a gold. On 1 of the 200 questions without a gold" in page
    assert "Row 50? The baseline answered 1. It skipped, and answered 2." in page
    assert sql(project, HEADLINE) == [("agreement", 200, None, 0.995, "pass", 0)]
    own_stats = "select n, golds, accuracy, agreement from skip_stats where arm = 'ton' and mode = 'auto'"
    assert sql(project, own_stats) == [(210, 10, 0.9, 0.995)]
    assert sql(project, own_stats.replace("skip_stats", "history.skip_stats")) == [(210, 10, 0.9, 0.995)]


def test_a_few_golds_can_fail_a_model_that_mostly_agrees(report, project):
    report([1] * 12 + [""] * 600, answering(lambda n: "2" if n < 12 else "1"), answering(lambda n: "1"))
    assert sql(project, HEADLINE) == [("accuracy", 12, 0, None, "fail", 0)]


def test_thoughts_that_were_cut_where_no_answer_can_be_checked_are_no_reason_to_ship(report, project):
    reply = answering(lambda n: EMAIL if n >= 100 else "1")
    for text in report([""] * 110, reply, reply):
        assert "Do not ship it yet: it cuts thoughts where no answer can be checked" in text
        assert "because there are no golds" in text and "ton cut its thought on 10 of them" in text
    assert sql(project, "select distinct accuracy, accuracy_low, accuracy_high from skip_stats") == [(None,) * 3]


def test_without_a_gold_or_a_short_answer_there_is_no_verdict(report):
    for text in report([""] * 20, answering(lambda n: EMAIL), answering(lambda n: EMAIL)):
        assert "no example has a gold, and the baseline gave no short answer" in text and "fewer" not in text


def test_answers_that_were_read_from_the_model_are_counted(report):
    def own(n, mode):
        return {"completion": replies()(n, mode), "elicited_answer": "1" if n < 3 else None}

    for text in report([1] * 80, own, replies()):
        assert "No rule found the answer in 3 of its replies and 0 of the baseline's" in text
