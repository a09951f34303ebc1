from types import SimpleNamespace

import pytest

from tests.helpers import plan, write_experiment
from ton_pipeline.cli import summary
from ton_pipeline.results.report.findings import Findings
from ton_pipeline.runtime.inventory import Inventory

BASELINE = {"arm": "routed", "mode": "think", "accuracy": 0.95, "mean_tokens": 50}
OWN = BASELINE | {"mode": "auto", "n": 200, "accuracy": 0.94, "mean_tokens": 20, "skip_rate": 0.7, "margin": 0.05}
OWN |= {"difference": -0.01, "difference_low": -0.03, "difference_high": 0.01, "verdict": "pass", "n_needed": None}
OWN |= {"format_rate": 1, "seeds": 1}
STAGES = {"sft": SimpleNamespace(metrics={}), "grpo": SimpleNamespace(metrics={"kept_step": 8, "steps": 12})}


@pytest.fixture
def lines(project, monkeypatch):
    write_experiment(project, {"parts": {"a": {"extends": "smoke"}}})
    monkeypatch.chdir(project.root)
    monkeypatch.delenv("UV", raising=False)
    monkeypatch.setattr(summary, "provenance_of", lambda *_: SimpleNamespace(stages=STAGES))

    def of(baseline=BASELINE, **own):
        found = Findings("exp-a", "test", "routed", [], OWN | own, baseline, [], "exp")
        monkeypatch.setattr(summary, "findings", lambda *_: found)
        return summary.summary(Inventory(plan(project)), "exp-a")

    return of


def test_a_pass_gives_both_sides_and_the_export(lines):
    assert lines() == [
        "exp-a, on 200 test examples:",
        "  routed is right on 94.0% with 20.0 output tokens, and skips the thought on 70%.",
        "  GRPO kept the weights of step 8 of 12, which did best on the validation split.",
        "  The baseline, routed forced to think, is right on 95.0% with 50.0 output tokens.",
        "That is 60% fewer output tokens, and a difference in accuracy of -1.0 points (95% interval -3.0 to +1.0).",
        "Verdict: pass. The interval rules out a loss of 5 points.",
        "Next, export the model: ton export exp-a exported --arm routed",
    ]


def test_any_other_outcome_leads_back_to_the_files_run(lines):
    assert lines(verdict="inconclusive", n_needed=1200)[-1] == (
        "Next, add test examples (about 1,200 would settle it), then: ton run exp"
    )
    assert lines(verdict="fail", mean_tokens=60)[-3].startswith("That is 20% more output tokens")
    assert lines(None)[-2] == "There is no verdict, because there is no baseline."


def test_the_command_works_from_where_the_user_stands(lines, project, monkeypatch):
    monkeypatch.chdir(project.root / "experiments")
    monkeypatch.setenv("UV", "uv")
    assert lines(verdict="fail")[-1].endswith(f": uv run ton run exp --project {project.root}")


def test_a_model_that_already_thinks_is_given_as_it_was(lines, monkeypatch):
    monkeypatch.setitem(STAGES, "sft", SimpleNamespace(metrics={"think_block": "native"}))
    base = {"accuracy": 0.9, "mean_tokens": 300}
    monkeypatch.setattr(summary, "rows_of", lambda project, table, way: [base] * (way["checkpoint"] == "base"))
    before = "  Before training it was right on 90.0% with 300.0 output tokens."
    assert before in lines(checkpoint="grpo")
    assert before not in lines(checkpoint="base")
