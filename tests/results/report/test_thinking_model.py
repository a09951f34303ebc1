"""The report of a tiny thinking model that really learned to stop. A quarter of its prompts ask for a letter."""

import json
import re
import shutil

import pytest

from tests.choosing.conftest import overthinking  # noqa: F401
from tests.choosing.test_stopping import learned  # noqa: F401
from tests.helpers import plan, run, sql
from tests.results.scripted import set_report_keys, text_of
from ton_pipeline.cli.export import show_report
from ton_pipeline.cli.summary import summary
from ton_pipeline.results.report import stopping
from ton_pipeline.runtime.inventory import Inventory


@pytest.fixture
def report(learned, project, monkeypatch):  # noqa: F811
    """A function that gives the page's text, and what its plot of the alternatives was drawn from."""
    shutil.copytree(learned.root, project.root, dirs_exist_ok=True)
    set_report_keys(project, margin=0.2)
    plots, chart = [], stopping.chart
    monkeypatch.setattr(stopping, "chart", lambda *drawn, **keys: plots.append(drawn) or chart(*drawn, **keys))

    def of():
        show_report(project, "exp")
        return text_of(project), plots[-1]

    return of


def test_with_golds_it_shows_the_alternatives_and_where_thoughts_were_cut(report, project):
    text, (lines, _, measure, marks) = report()
    assert "Ship it: it keeps its accuracy on" in text and "The baseline is the model as it was, untouched" in text
    assert "no short answer to compare on 6 prompts (25%), and stopping cut its thought on 0 of them" in text
    assert measure == "accuracy" and {*lines, *marks} > {*stopping.METHODS.values(), "this model"}
    assert text.count("No thought on a random share, of") == text.count("A fixed cap on the thought, of") == 1
    assert marks["this model"] == sql(project, "select mean_tokens, accuracy from arm_stats where arm = 'stopping'")
    cuts = re.findall(r"(\d) <think> .*?So (\d)\. Cut here: (\d+) output tokens in place of (\d+) (?:Ok|Yes)\.", text)
    assert len(cuts) == 4 and all(asked == found and int(own) < int(whole) for asked, found, own, whole in cuts)
    assert "The dial" not in text and "It ends the thought early on 50%" in str(
        summary(Inventory(plan(project)), "exp")
    )


def test_without_golds_the_verdict_stands_on_agreement_with_the_original(report, project):
    file = project.root / "data/prompts.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text("\n".join(json.dumps({"question": row["question"], "split": row["split"]}) for row in rows))
    run(project)
    text, (_, _, measure, _) = report()
    for said in (text, " ".join(summary(Inventory(plan(project)), "exp"))):
        assert "Ship it: it keeps its answers on" in said and "and not on accuracy, because there are no golds" in said
    assert measure == "agreement" and "Agreement 100.0%" in text and "Accuracy" not in text
    headline = "select baseline_arm, measure, n, accuracy, agreement from verdicts where is_headline"
    assert sql(project, headline) == [("original", "agreement", 18, None, 1)]
    stats = "select golds, accuracy, agreement, skip_rate, stop_rate from skip_stats where arm = 'stopping'"
    assert sql(project, stats) == [(0, None, 1, 0.25, 0.5)]
