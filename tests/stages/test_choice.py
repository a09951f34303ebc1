import pytest

from tests.helpers import not_fresh, plan, run, states, tiny_experiment, write_experiment
from ton_pipeline.errors import TonError


def routed(project, model, **overrides):
    experiment = tiny_experiment(project, model, choice={}, **overrides)
    experiment["grpo"] |= {"think_price": 0.1, "generations": 4, "max_tokens": 32}
    return experiment


def test_an_edit_makes_only_what_it_reaches_stale(project, tiny):
    write_experiment(project, experiment := routed(project, tiny("qwen3_vl"), precision="bfloat16"))
    run(project)
    later = {"choice", "predictions", "scores"}
    for section, edit, stale in [
        ("evaluate", {"batch_size": 2}, set()),
        ("choice", {"examples": 5}, later | {"gains"}),
        ("grpo", {"steps": 3}, later | {"gains", "grpo"}),
        ("grpo", {"token_budget": 40}, later),
        ("grpo", {"think_price": 0.2}, later),
    ]:
        write_experiment(project, experiment | {section: experiment[section] | edit})
        assert not_fresh(project) == stale, edit
    assert states(project)["exp/ton/choice"].reason == "grpo.think_price 0.1 → 0.2"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"choice": {}}, "`choice` needs a price"),
        ({"choice": {}, "grpo": None}, "`choice` needs a price"),
        ({"grpo": {"token_budget": 30, "skip_bonus": 0.2}}, "`token_budget` takes the place of `skip_bonus`"),
        ({"grpo": {"token_price": 0.01, "generations": 3}}, "`token_price` halves each group"),
        ({"grpo": {"token_price": 0.01}, "tuning": {"rank": 512}}, "at most 511"),
    ],
)
def test_what_cannot_be_trained_is_refused(project, keys, cause):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes"}, **keys})
    assert cause in plan(project).broken["exp"]


def test_a_model_without_a_gated_mlp_is_refused_before_it_trains(project, tiny):
    write_experiment(project, routed(project, tiny("phi3")))
    with pytest.raises(TonError, match="which `phi3` models lack"):
        run(project)
