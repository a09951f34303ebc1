"""The report in each of its variants. The completions are scripted, and all from the scores onwards is real."""

import html
import re
import shutil

import pytest

from tests.helpers import not_fresh, plan, run, save_pictures, sql, write_csv, write_experiment
from ton_pipeline.answers.completion import SKIP, write_completion
from ton_pipeline.cli.export import show_report
from ton_pipeline.cli.summary import summary
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.report import mistakes
from ton_pipeline.results.report.freshness import report_status
from ton_pipeline.runtime.inventory import Inventory

TEST, VALIDATION = 120, 20


def replies(wrong=lambda n, mode: False, skips=lambda n: n % 2, thought="It is a long thought."):
    def reply(n, mode):
        skipped = mode == "skip" or (mode == "auto" and skips(n))
        return write_completion(SKIP if skipped else thought, "0" if wrong(n, "skip" if skipped else "think") else "1")

    return reply


@pytest.fixture
def report(project, tiny, monkeypatch):
    """A function from a script and experiment keys to the report's text. Question n is about image n.

    With a `model` of its own, the table has no images.
    """

    def of(reply, **keys):
        def complete(job, source, checkpoint, asked, *_):
            def record(n, mode):
                text = reply(n, mode)
                counts = {"prompt_tokens": 50, "completion_tokens": len(text), "thought_tokens": 0}
                return {"completion": text, "truncated": False, "p_skip": n / 200, "frame": [1, 1], **counts}

            numbers = (int(re.search(r"\d+", prompts["auto"].message)[0]) for prompts in asked)
            return [{mode: record(n, mode) for mode in prompts} for n, prompts in zip(numbers, asked, strict=True)]

        monkeypatch.setattr("ton_pipeline.stages.predictions_run.complete", complete)
        save_pictures(project.root / "data", TEST + VALIDATION + 2)
        splits = ["test"] * TEST + ["validation"] * VALIDATION + ["train"] * 2
        rows = [
            (f"{n}.png", f"Row {n}?", "a" if n % 10 == 9 and keys.get("mixed") else 1, "I see.", split, f"}}<i>{n % 3}")
            for n, split in enumerate(splits)
        ]
        table, first = [("image", "question", "answer", "thought", "split", "line"), *rows], int("model" in keys)
        write_csv(project.root / "data/t.csv", [row[first:] for row in table])
        keys.pop("mixed", None)
        experiment = {"model": str(tiny("smolvlm")), "dataset": {"path": "data/t.csv"}, "sft": None, "grpo": None}
        evaluate = {"timed": 0, "direct": False} | keys.pop("evaluate", {})
        write_experiment(project, experiment | {"precision": "float32", "evaluate": evaluate} | keys)
        run(project)
        show_report(project, "exp")
        return text_of(project)

    return of


def text_of(project):
    body = project.report("exp").read_text().partition("<body>")[2]
    return " ".join(
        html.unescape(re.sub(r"</?(?:code|strong)>|(<[^>]+>)", lambda tag: " " * bool(tag[1]), body)).split()
    )


def test_a_pass_says_to_ship_what_it_saves_and_what_to_doubt(report, project):
    text = report(replies(lambda n, mode: mode == "skip" and n % 2 == 0))
    first = text.partition("What each stage added")[0]
    assert "Ship it: it keeps its accuracy on 18% fewer output tokens." in first
    assert "With the prompt 9% fewer 94.5 against 104.0" in first and "ton export exp exported --arm ton" in first
    assert "smolvlm was tested as it is, with no training, on 120 test examples of data/t.csv" in first
    assert "the same model, forced to think" in first and "120 examples are few" in first
    assert "made no mistake" in text and "Never thinking" not in text

    with project.experiments()["exp"].open("a") as file:
        file.write("scoring: {tolerance: 0.5}\n")
    with pytest.raises(TonError, match="no current results"):
        show_report(project, "exp")
    assert text_of(project).startswith("This page is out of date: scoring.tolerance")


def test_a_fail_lists_every_mistake_under_its_filters(report, project, monkeypatch):
    text = report(replies(lambda n, mode: mode == "skip" or n < 4), mixed=True)
    assert "Do not ship it: it loses too much accuracy." in text and "lower the price of thinking" in text
    page = project.report("exp").read_text()
    articles = re.findall(r'<article class="([^"]*)">.*?Row (\d+)', page, re.DOTALL)
    assert sorted(int(n) for _, n in articles) == [n for n in range(TEST) if n % 2 or n < 4]
    options = {html.unescape(label): name for name, label in re.findall(r'<option id="([^"]+)">([^<]+)', page)}

    def shown(label):
        assert f"#mistakes:has(#{options[label]}:checked) article:not(.{options[label]})" in page
        return sorted(int(n) for classes, n in articles if options[label] in classes.split())

    assert shown("It thought (2)") == [0, 2]
    assert shown("text (12)") == list(range(9, TEST, 10))
    assert shown("}<i>0 (21)") == [0, *range(3, TEST, 6)]
    assert "<i>" not in page

    monkeypatch.setattr(mistakes, "MOST", 10)
    show_report(project, "exp")
    assert "wrong on 62 of the 120 questions. This page lists 10 of them" in text_of(project)


def test_a_text_only_model_has_a_verdict_and_its_mistakes_without_pictures(report, project, tiny):
    text = report(replies(lambda n, mode: n < 4), model=str(tiny("llama")))
    assert "Ship it" in text and "wrong on 4 of the 120 questions" in text and "Row 3?" in text
    assert "The example's image" not in project.report("exp").read_text()


def test_an_inconclusive_verdict_says_how_many_examples_would_settle_it(report):
    text = report(replies(lambda n, mode: mode == "skip" and n in (1, 3, 5)))
    assert re.search(r"Do not ship it yet: the test cannot tell\..*add test examples \(about [\d,]+ would", text)


def test_a_pass_that_saves_nothing_is_no_reason_to_ship(report):
    text = report(replies(skips=lambda n: False))
    assert "It keeps its accuracy, but saves no tokens." in text and "Never thinking is enough" in text


def test_without_a_baseline_there_is_no_claim(report):
    text = report(replies(), evaluate={"modes": ["auto"]})
    assert "exp: no verdict There is nothing to compare it with." in text and "add think to evaluate.modes" in text
    assert "fewer" not in text


def test_malformed_replies_bring_no_claim(report, project):
    text = report(lambda n, mode: "Well. " * (2 if mode == "auto" else 9))
    for said in (text, " ".join(summary(Inventory(plan(project)), "exp"))):
        assert "only 0% of its replies are a think block" in said
        assert "fewer" not in said and "would settle" not in said
    assert "its replies are malformed" in text


def test_the_dial_says_where_its_threshold_misses_on_the_test_split(report, project):
    text = report(replies(lambda n, mode: mode == "skip" and n < TEST))
    assert "That misses the margin: it is 99.2 points below always thinking." in text
    assert "ton predict exported table.csv --out answers.csv --mode dial" in text
    with project.experiments()["exp"].open("a") as file:
        file.write("report: {token_budget: 20}\n")
    show_report(project, "exp")
    assert re.search("although none was within it.*That is over the budget", text_of(project))


def test_several_seeds_and_each_stages_gain(report):
    calls = iter(range(10**6))

    def reply(n, mode):
        """The base model comes first, and is wrong on a half."""
        untrained = next(calls) % (2 * 3 * (TEST + VALIDATION)) < 3 * (TEST + VALIDATION)
        return replies(lambda n, mode: untrained and n < TEST / 2)(n, mode)

    text = report(reply, seeds=[0, 1], sft={"steps": 1, "batch_size": 2})
    assert "was trained on 2 examples of data/t.csv" in text and "means of 2 seeds" in text
    assert "The base model 50.0% 50.0%" in text and "After fine-tuning 100.0% +50.0 50.0%" in text
    assert "For seed 1, the validation examples" in text


def test_a_real_runs_page_shows_text_as_text_and_needs_no_other_file(exported, tmp_path):
    project = Project(shutil.copytree(exported("one")[0].root, tmp_path / "copy"))
    show_report(project, "exp")
    page = project.report("exp").read_text()
    assert "<h1>exp: inconclusive</h1>" in page and "It was trained once" in page and "Median wait" in page
    assert "This run did not evaluate base and sft" in page
    assert "&lt;script&gt;alert(1)" in page and "&lt;b&gt;" in page
    assert "<script" not in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert sql(project, "select count(*), min(seconds) > 0 from latencies") == [(9, True)]

    assert report_status(Inventory(plan(project)), "exp").state == "fresh"
    with project.experiments()["exp"].open("a") as file:
        file.write("report: {margin: 0.9}\n")
    assert (report_status(Inventory(plan(project)), "exp").state, not_fresh(project)) == ("stale", set())
    show_report(project, "exp")
    assert "exp: pass" in project.report("exp").read_text()
