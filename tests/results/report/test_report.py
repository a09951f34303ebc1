"""The report in each of its variants. The completions are scripted, and all from the scores onwards is real."""

import html
import re
import shutil

import pytest
import yaml

from tests.helpers import not_fresh, plan, run, save_pictures, sql, write_csv, write_experiment
from tests.results.scripted import ARMS, replies, script, set_report_keys, text_of
from ton_pipeline.cli.export import export_arm, show_report
from ton_pipeline.cli.summary import summary
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.report import mistakes
from ton_pipeline.results.report.freshness import report_status
from ton_pipeline.runtime.inventory import Inventory

TEST, VALIDATION = 120, 20


@pytest.fixture
def report(project, tiny, monkeypatch):
    """A function from a script and experiment keys to the report's text. Question n is about image n.

    The baseline always thinks, and replies as `baseline` says. With a `model` of its own, the table has no images.
    """

    def of(reply, baseline=None, untrained=None, **keys):
        script(monkeypatch, reply, baseline, untrained)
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
        experiment |= {"precision": "float32", "evaluate": evaluate, "arms": ARMS, "report": {"baseline": "told"}}
        write_experiment(project, experiment | keys)
        run(project)
        show_report(project, "exp")
        return text_of(project)

    return of


def test_a_pass_says_to_ship_what_it_saves_and_what_to_doubt(report, project):
    text = report(replies(lambda n, mode: mode == "skip" and n % 2 == 0))
    first = text.partition("How it was made")[0]
    assert "Ship it: it keeps its accuracy on 18% fewer output tokens." in first
    assert (
        "Tokens with the prompt 9% fewer 94.5 against 104.0" in first and "ton export exp exported --arm ton" in first
    )
    assert "smolvlm was tested as it is, with no training, on 120 test examples of data/t.csv" in first
    assert "The baseline is another arm, called told." in first and "120 examples are few" in first
    assert "made no mistake" in text and "Never thinking" not in text

    with project.experiments()["exp"].open("a") as file:
        file.write("scoring: {tolerance: 0.5}\n")
    with pytest.raises(TonError, match="no current results"):
        show_report(project, "exp")
    assert text_of(project).startswith("This page is out of date: scoring.tolerance")


def test_a_fail_lists_every_mistake_under_its_filters(report, project, monkeypatch):
    text = report(replies(lambda n, mode: mode == "skip" or n < 4), mixed=True)
    assert "Do not ship it: it loses too much accuracy." in text and "add choice: {} to the arm" in text
    assert "Even forced to think" not in text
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


def test_without_a_baseline_there_is_no_claim(report, project):
    text = report(replies(), report={"baseline": False})
    assert "exp: no verdict There is nothing to compare it with." in text
    assert "fewer" not in text and "Ship it" not in text
    assert sql(project, "select count(*) > 0, bool_or(is_headline) from verdicts") == [(True, False)]


def test_a_baseline_that_was_not_evaluated_alike_gives_no_verdict(report):
    text = report(replies(), arms=ARMS | {"told": ARMS["told"] | {"evaluate": {"splits": ["validation"]}}})
    assert "the baseline, told, was not evaluated in the mode auto on the test examples" in text
    assert "Ship it" not in text


def test_the_saving_is_split_by_cause_and_the_headline_is_marked(report, project):
    """A thought takes 54 tokens, the baseline's 64 and a skip 35. It skips the odd rows."""
    own = replies(lambda n, mode: n < 24 or (mode == "skip" and n < 36))
    text = report(own, baseline=replies(thought="It is a long, long, long one.. "))
    assert "The baseline writes 64.0 output tokens" in text
    assert "Skips that were right 35.0% 6.7 10.4%" in text
    assert "a thought would not have saved either 10.0% 1.9 3.0%" in text
    assert "Skips that lost an answer 5.0% 0.9 1.5%" in text
    assert "Its thoughts being shorter than the baseline's 10.0 15.6% In all 19.5 30.5%" in text
    assert "Even forced to think, ton is 20.0 points short of the baseline." in text
    headlines = "select split, arm, mode, baseline_arm, baseline_mode from verdicts where is_headline order by all"
    assert sql(project, headlines) == [(split, "ton", "auto", "told", "auto") for split in ("test", "validation")]


def test_a_malformed_baseline_gives_no_verdict(report):
    text = report(replies(), baseline=lambda n, mode: "<think>" + "Well. " * 20)
    assert "Do not ship it yet: the baseline's replies are malformed." in text and "fewer" not in text


def test_a_pass_that_comes_from_the_cap_on_the_baseline_is_no_reason_to_ship(report):
    def baseline(n, mode):
        return {"completion": "<think>" + "Well. " * 20, "truncated": True} if n < 40 else replies()(n, mode)

    text = report(replies(lambda n, mode: 40 <= n < 50), baseline=baseline)
    assert "exp: pass Do not ship it yet: it passes only because the baseline is cut off." in text
    assert "cut off 0 of its replies and 40 of the baseline's." in text
    assert (
        "Where the baseline finished, it is right on 87.5% against 100.0%, and writes 44.5 output tokens against 54.0."
        in text
    )


def test_malformed_replies_bring_no_claim(report, project):
    text = report(lambda n, mode: "Well. " * (2 if mode == "auto" else 9))
    for said in (text, " ".join(summary(Inventory(plan(project)), "exp"))):
        assert "only 0% of its replies are a think block" in said
        assert "fewer" not in said and "would settle" not in said
    assert "its replies are malformed" in text


def test_a_threshold_that_loses_on_the_test_split_is_no_default(report, project):
    """On validation a skip is always right, and on the test split never."""
    text = report(replies(lambda n, mode: mode == "skip" and n < TEST))
    assert sql(project, "from thresholds") == [] and "The export has no default threshold" in text
    assert "Its own choice 50.0% 50.0% 44.5" in text and "Threshold 0.448 75.0% +25.0 25.0% 49.2" in text
    assert "ton predict exported table.csv --out answers-0.448.csv --mode dial --threshold 0.448" in text
    assert text.count("ton export exp exported --arm ton") == 1
    set_report_keys(project, token_budget=20)
    show_report(project, "exp")
    assert "No threshold is within your budget of 20 tokens" in text_of(project)


def test_several_seeds_and_each_stages_gain(report):
    untrained, sft = replies(lambda n, mode: n < TEST / 2), {"steps": 1, "batch_size": 2}
    text = report(replies(), untrained=untrained, seeds=[3, 1], sft=sft, arms=None, report={})
    assert "The baseline is the same model trained always to think, called always-think." in text
    assert "was trained on 2 examples of data/t.csv" in text and "means of 2 seeds" in text
    assert "The base model 50.0% 50.0%" in text and "After fine-tuning 100.0% +50.0 50.0%" in text
    assert "for seed 3, which the export takes" in text


def test_an_arm_that_learns_its_thoughts_first_shares_them_with_its_baseline(report, project):
    keys = {"sft": {"steps": 1, "batch_size": 2}, "choice": {"examples": 8}, "arms": None, "report": {}}
    text = report(replies(), **keys, evaluate={"max_tokens": 24})
    assert re.search("The base model 100.*After fine-tuning 100.*After the choice 100", text)
    assert "Every example kept its reasoning. Learning to skip. In 1 more steps" in text
    assert "The choice. 8 examples" in text and "within 1 point of thinking in full" in text
    assert sql(project, "select count(*), count(distinct key) from artifacts where stage = 'sft'") == [(2, 1)]
    assert sql(project, "select distinct checkpoint from final_predictions where arm = 'ton'") == [("choice",)]
    fitted = "select split, count(*) from mode_outcomes where held_out_p_skip <> p_skip group by all"
    assert sql(project, fitted) == [("validation", 8)]

    export_arm(project, "exp", project.root / "out", None, None)
    card = (project.root / "out/README.md").read_text()
    assert "the checkpoint `choice`" in card and '{"choice.max_loss": 0.01}' in card
    assert "The baseline, always-think, is the same model trained always to think" in card


def test_a_choice_alone_is_judged_against_the_untouched_model_and_never_on_its_own_rows(report, project):
    keys = {"choice": {"examples": 8}, "arms": None, "report": {}}
    text = report(replies(), **keys, evaluate={"max_tokens": 24})
    assert "was taught only when to skip its thought, on 8 examples" in text
    assert "The baseline is the model as it was, untouched" in text and "Ship it" in text
    text = report(replies(), **keys, evaluate={"max_tokens": 24, "splits": ["validation"]})
    assert "It has not been tested on new examples." in text and "Ship it" not in text


def test_a_real_runs_page_shows_text_as_text_and_needs_no_other_file(exported, tmp_path):
    project = Project(shutil.copytree(exported("one")[0].root, tmp_path / "copy"))
    content = yaml.safe_load(project.experiments()["exp"].read_text())
    arms = {"ton": {}, "untrained": {"sft": None, "grpo": None, "evaluate": {"checkpoints": ["base"]}}}
    write_experiment(project, content | {"arms": arms, "report": {"baseline": "untrained"}})
    run(project)
    show_report(project, "exp")
    page = project.report("exp").read_text()
    assert "baseline&#39;s replies are malformed" in page and "It was made once" in page and "Points gained" not in page
    assert "To compare the model after each stage" in page and "Each step of GRPO" in page
    assert "&lt;script&gt;alert(1)" in page and "&lt;b&gt;" in page
    assert "<script" not in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert sql(project, "select count(*), min(seconds) > 0 from latencies where arm = 'ton'") == [(9, True)]

    assert report_status(Inventory(plan(project)), "exp").state == "fresh"
    set_report_keys(project, margin=0.9)
    assert (report_status(Inventory(plan(project)), "exp").state, not_fresh(project)) == ("stale", set())
    show_report(project, "exp")
    assert report_status(Inventory(plan(project)), "exp").state == "fresh"
