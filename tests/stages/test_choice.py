import pytest

from tests.helpers import nodes, not_fresh, plan, run, sql, states, tiny_experiment, write_experiment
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
        ("choice", {"examples": 3}, later | {"gains"}),
        ("corpus", {"dropout": 0.3}, later | {"gains", "grpo", "skip_sft"}),
        ("choice", {"max_loss": 0.2}, set()),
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
        ({"choice": {}, "grpo": {"skip_reward": 1}}, "`choice` takes the place of `skip_bonus`"),
        ({"grpo": {"token_budget": 30, "skip_bonus": 0.2}}, "`grpo.token_budget` takes the place of `skip_bonus`"),
        ({"grpo": {"think_price": 0.1, "generations": 5}}, "`grpo.think_price` halves each group"),
        ({"grpo": {"token_price": 0.01}, "tuning": {"rank": 512}}, "at most 511"),
    ],
)
def test_what_cannot_be_trained_is_refused(project, keys, cause):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes"}, **keys})
    assert cause in plan(project).broken["exp"]


def test_a_model_without_a_gated_mlp_is_refused_before_it_trains(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("phi3"), choice={}, grpo=None))
    with pytest.raises(TonError, match="which `phi3` models lack"):
        run(project)


def test_a_dataset_without_validation_rows_is_refused_before_it_trains(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("smolvlm")) | {"choice": {}, "grpo": None})
    with pytest.raises(TonError, match=r"dataset\.fractions\.validation"):
        run(project)
    assert "sft" in not_fresh(project)


@pytest.mark.parametrize(
    ("keys", "stages", "checkpoints"),
    [
        ({"grpo": {"think_price": 0.1}}, "corpus sft skip_sft grpo gains choice", "base sft grpo"),
        ({"choice": {}, "evaluate": {"checkpoints": ["choice"]}}, "corpus sft skip_sft grpo gains choice", "grpo"),
        ({"choice": {}, "skip_sft": None}, "corpus sft grpo gains choice", "base sft grpo"),
        ({"choice": {}, "grpo": None}, "corpus sft skip_sft gains choice", "base sft choice"),
        ({"choice": {}, "grpo": None, "corpus": {"dropout": 0}}, "corpus sft gains choice", "base sft choice"),
        ({"choice": {}, "grpo": None, "sft": None}, "gains choice", "base choice"),
        ({}, "corpus sft grpo", "base sft grpo"),
    ],
)
def test_the_choice_follows_whatever_training_the_arm_has(project, keys, stages, checkpoints):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes"}, "report": {"baseline": False}, **keys})
    *trained, predictions, _ = (node for node in nodes(project) if node.arm)
    assert [node.stage.name for node in trained] == stages.split()
    assert predictions.params.evaluate.checkpoints == checkpoints.split()


def test_after_sft_alone_the_choice_starts_from_the_baselines_own_model(project, tiny):
    arms = {"always-think": {"corpus": {"dropout": 0}, "choice": None}, "routed": {}}
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), choice={}, grpo=None, arms=arms))
    assert [asset.split("/")[-1] for asset in run(project) if "routed" in asset] == [
        "skip_sft",
        "gains",
        "choice",
        "predictions",
        "scores",
    ]
    assert sql(project, "select distinct split from gains join examples using (example_id)") == [("validation",)]
    assert sql(project, 'select distinct arm, "checkpoint" from arm_stats order by 1') == [
        ("always-think", "sft"),
        ("routed", "choice"),
    ]


@pytest.mark.parametrize(
    ("keys", "stages"),
    [
        ({"sft": None, "grpo": None, "choice": {}}, "stops choice predictions scores alternatives"),
        ({"sft": None, "grpo": None, "choice": {"alternatives": False}}, "stops choice predictions scores"),
        ({"sft": None, "grpo": None, "choice": {"stop": False}}, "gains choice predictions scores"),
        ({"grpo": None, "choice": {}}, "corpus sft skip_sft gains stops choice predictions scores"),
        ({"sft": None, "grpo": {"think_price": 0.1}}, "grpo gains choice predictions scores"),
    ],
)
def test_a_model_that_already_thinks_learns_to_stop_by_default(project, keys, stages):
    thinking = {"model": "a/b", "prompt": {"thinks": True}, "dataset": {"source": "scenes"}}
    write_experiment(project, thinking | {"report": {"baseline": False}, **keys})
    assert [node.stage.name for node in nodes(project) if node.arm] == stages.split()
