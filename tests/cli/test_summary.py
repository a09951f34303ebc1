from types import SimpleNamespace

import pytest

from tests.helpers import plan, write_experiment
from ton_pipeline.cli import summary
from ton_pipeline.results.report.coverage import Coverage
from ton_pipeline.results.report.findings import Findings
from ton_pipeline.results.report.provenance import Provenance
from ton_pipeline.runtime.inventory import Inventory

BASELINE = {"arm": "always-think", "mode": "auto", "accuracy": 0.95, "mean_tokens": 50, "format_rate": 1}
BASELINE |= {"split": "test", "baseline_arm": "always-think", "is_baseline": True, "is_judged": False}
BASELINE |= {"n": 200, "golds": 200, "agreement": 1, "stop_rate": 0, "measure": "accuracy"}
OWN = BASELINE | {"arm": "routed", "accuracy": 0.94, "mean_tokens": 20, "skip_rate": 0.7, "margin": 0.05}
OWN |= {"difference": -0.01, "difference_low": -0.03, "difference_high": 0.01, "verdict": "pass", "n_needed": None}
OWN |= {"seeds": 1, "is_baseline": False, "is_judged": True}
TRAINED = {"sft": {}, "grpo": {}}
MAX_LOSS = {"choice": {"grpo": {"think_price": None}, "choice": {"max_loss": 0.01}}}


def made(stages):
    """Each stage has its parameters. GRPO kept its best step."""
    metrics = {"grpo": {"kept_step": 8, "steps": 12}}
    outputs = {name: SimpleNamespace(parameters=own, metrics=metrics.get(name, {})) for name, own in stages.items()}
    merged = {key: value for own in stages.values() for key, value in own.items()}
    return Provenance(outputs, {"model": "a/b", "prompt": {}, **merged})


@pytest.fixture
def lines(project, monkeypatch):
    write_experiment(project, {"parts": {"a": {"extends": "smoke"}}})
    monkeypatch.chdir(project.root)
    monkeypatch.delenv("UV", raising=False)

    def of(stages=TRAINED | MAX_LOSS, baseline=TRAINED, thinking=0, **own):
        judged = OWN | own
        forced = OWN | {"mode": "think", "difference": thinking, "difference_high": thinking + 0.02}
        provenances = {"routed": made(stages), "always-think": made(baseline)}
        found = Findings("exp-a", "exp", [judged, forced, dict(BASELINE)], judged, provenances, [], Coverage(200))
        monkeypatch.setattr(summary, "findings", lambda *_: found)
        return summary.summary(Inventory(plan(project)), "exp-a")

    return of


def test_a_pass_gives_both_sides_and_the_export(lines):
    assert lines() == [
        "exp-a, on 200 test examples:",
        "  routed is right on 94.0% with 20.0 output tokens, and skips the thought on 70%.",
        "  GRPO kept the weights of step 8 of 12, which did best on the validation split.",
        "  The baseline, always-think (the same model trained always to think), is right on 95.0% with 50.0 output "
        "tokens.",
        "That is 60% fewer output tokens, and a difference in accuracy of -1.0 points (95% interval -3.0 to +1.0).",
        "Verdict: pass. The interval rules out a loss of 5 points.",
        "Ship it: it keeps its accuracy on 60% fewer output tokens.",
        "Next, export the model: ton export exp-a exported --arm routed",
    ]
    assert "rules out a loss of 1 point." in lines(margin=0.01)[-3]
    assert "(the model as it was, untouched)" in lines(baseline={})[3]


def test_any_other_outcome_leads_back_to_the_files_run(lines):
    assert lines(verdict="inconclusive", n_needed=1200)[-1] == (
        "Next, add test examples (about 1,200 would settle it), then: ton run exp"
    )
    assert lines(verdict="fail", mean_tokens=60)[-4].startswith("That is 20% more output tokens")
    assert lines(baseline_arm=None)[-2].startswith("There is no verdict, because there is no baseline")
    assert lines(baseline_arm="routed")[-2] == "There is no verdict, because this arm is the baseline."


@pytest.mark.parametrize(
    ("split", "stages", "has_verdict"),
    [("validation", TRAINED | MAX_LOSS, False), ("validation", TRAINED, True), ("train", TRAINED, False)],
)
def test_no_verdict_rests_on_examples_that_the_model_was_fitted_on(lines, split, stages, has_verdict):
    said = " ".join(lines(stages, split=split))
    assert ("Ship it" in said, "which it was fitted on" in said) == (has_verdict, not has_verdict)


@pytest.mark.parametrize(
    ("stages", "to_think_more", "to_think_less"),
    [
        (MAX_LOSS, "lower `choice.max_loss`", "raise `choice.max_loss`"),
        ({"choice": {"grpo": {"think_price": 0.0}}}, "lower `grpo.think_price`", "raise `grpo.think_price`"),
        ({"choice": {"grpo": {"token_budget": 9}}}, "raise `grpo.token_budget`", "lower `grpo.token_budget`"),
        (TRAINED, "add `choice: {}`", "add `choice: {}`"),
    ],
)
def test_the_advice_names_the_arms_own_objective(lines, stages, to_think_more, to_think_less):
    assert to_think_more in lines(stages, verdict="fail")[-1]
    assert to_think_less in lines(stages, mean_tokens=50)[-1]


@pytest.mark.parametrize(
    ("stages", "baseline", "step"),
    [
        (TRAINED | {"skip_sft": {}} | MAX_LOSS, TRAINED, "raise `skip_sft.beta`"),
        ({"corpus": {"corpus": {"dropout": 0.5}}} | TRAINED, TRAINED, "trains on every thought"),
        (TRAINED | MAX_LOSS, {}, "set `sft: null`, `grpo: null`"),
    ],
)
def test_where_the_thoughts_fall_short_the_advice_is_about_training(lines, stages, baseline, step):
    said = lines(stages, baseline, thinking=-0.08, verdict="fail")
    assert said[-4].startswith("Even forced to think, routed is 8.0 points short of the baseline.")
    assert step in said[-1]


def test_the_command_works_from_where_the_user_stands(lines, project, monkeypatch):
    monkeypatch.chdir(project.root / "experiments")
    monkeypatch.setenv("UV", "uv")
    assert lines(verdict="fail")[-1].endswith(f": uv run ton run exp --project {project.root}")
