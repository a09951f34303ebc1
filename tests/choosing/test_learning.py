"""Training changes what a model does on unseen images, in the direction that its objective asks for."""

import csv

import pytest
import torch

import ton_pipeline
from tests.helpers import artifact, nodes, run, sql, write_csv, write_experiment
from ton_pipeline.choosing.skip_neuron import SkipNeuron
from ton_pipeline.choosing.slot import Slot
from ton_pipeline.data.examples import image_path
from ton_pipeline.results.publishing import publish
from ton_pipeline.serving.export import export


def by_colour(project, arm, checkpoint="grpo", column="skip_rate"):
    own = f"arm = '{arm}' and \"checkpoint\" = '{checkpoint}' and mode = 'auto' and column_name = 'colour'"
    return dict(sql(project, f"select value, {column} from slice_stats where {own}"))


def chosen(project, column, checkpoint="grpo"):
    return dict(
        sql(project, f"select arm, {column} from skip_stats where \"checkpoint\" = '{checkpoint}' and mode = 'auto'")
    )


def test_grpo_raises_accuracy(project, swatches):
    experiment = swatches(["red", "green"], puzzle=True)
    experiment["grpo"] |= {"steps": 40, "learning_rate": 0.001}
    write_experiment(project, experiment)
    run(project)
    assert chosen(project, "accuracy", "base") == {"ton": 0.5}
    assert chosen(project, "accuracy")["ton"] >= 0.9


def test_a_skip_bonus_changes_what_is_learned(project, swatches):
    """Both modes are right on red, so only the bonus tells them apart."""
    experiment = swatches(["red"])
    experiment["grpo"] |= {"steps": 15, "learning_rate": 0.0005}
    write_experiment(project, experiment | {"arms": {"plain": {}, "bonus": {"grpo": {"skip_bonus": 0.2}}}})
    run(project)
    p_skip = chosen(project, "mean_p_skip")
    assert p_skip["bonus"] > 0.9
    assert p_skip["bonus"] > p_skip["plain"] + 0.2


@pytest.mark.parametrize("method", ["lora", pytest.param("full", marks=pytest.mark.slow)])
def test_the_choice_is_learned_from_the_image_and_exported(project, swatches, method):
    experiment = swatches() | {"tuning": {"method": method}, "choice": {}}
    experiment["grpo"]["think_price"] = 0.3
    write_experiment(project, experiment)
    run(project)
    assert by_colour(project, "ton", "base") == {"red": 0, "green": 0, "blue": 0}
    assert by_colour(project, "ton") == {"red": 1, "green": 0, "blue": 0}
    assert chosen(project, "accuracy") == {"ton": 1}
    forced = "select count(distinct (example_id, mode, completion)), count(*) from predictions where mode <> 'auto'"
    assert sql(project, forced) == [(48, 96)]  # the edit changes no thought and no answer
    labelled = "select split, count(*) from gains join examples using (example_id) group by all"
    assert sql(project, labelled) == [("validation", 36)]

    assert_the_export_answers_as_evaluated(project)


def assert_the_export_answers_as_evaluated(project):
    predictions = next(node for node in nodes(project) if node.stage.name == "predictions")
    export(publish(project), predictions, project.root / "out")
    model = ton_pipeline.Model(project.root / "out")
    asked = "select any_value(image_hash), completion from final_predictions join examples using (example_id)"
    for image, completion in sql(project, f"{asked} where mode = 'auto' and arm = '{predictions.arm}' group by all"):
        assert model.ask(image_path(project, image), "Which?").completion == completion


def test_without_a_price_or_any_training_the_choice_spends_what_its_largest_loss_allows(project, swatches):
    """Skipping green or blue loses a third of the accuracy each. Blue's thought is the longer."""
    arms = {"strict": {"choice": {}}, "loose": {"choice": {"max_loss": 0.34}}}
    write_experiment(project, swatches() | {"grpo": None, "arms": arms})
    computed = run(project)
    assert by_colour(project, "strict", "choice") == {"red": 1, "green": 0, "blue": 0}
    assert by_colour(project, "loose", "choice") == {"red": 1, "green": 0, "blue": pytest.approx(1, abs=0.2)}
    assert "exp/loose/gains" not in computed
    assert sql(project, "select distinct split from gains join examples using (example_id) order by 1") == [
        ("train",),
        ("validation",),
    ]
    sides = "select colour, min(p_skip > 0.5), max(p_skip > 0.5) from choices join examples using (example_id)"
    assert sql(project, f"{sides} where arm = 'strict' and colour <> 'green' group by 1 order by 1") == [
        ("blue", False, False),
        ("red", True, True),
    ]
    assert_the_export_answers_as_evaluated(project)


@pytest.mark.slow
def test_a_long_thought_must_gain_more_than_a_short_one(project, swatches):
    """A thought gains as much on green as on blue, where it is 37 tokens longer."""
    arms = {"cheap": {"grpo": {"token_price": 0.01, "think_price": 0.2}}, "dear": {"grpo": {"token_price": 0.06}}}
    write_experiment(project, swatches() | {"arms": {name: arm | {"choice": {}} for name, arm in arms.items()}})
    computed = run(project)
    assert by_colour(project, "cheap") == {"red": 1, "green": 0, "blue": 0}
    assert by_colour(project, "dear") == {"red": 1, "green": 0, "blue": 1}
    assert [asset for asset in computed if "dear" in asset] == [
        f"exp/dear/{s}" for s in ("choice", "predictions", "scores")
    ]


def test_a_budget_is_met_and_spent_where_it_gains_most(project, swatches):
    """A skip takes 33 tokens. Thinking on green adds 4 to that, and on blue 41."""
    budgets = {"impossible": 20, "tight": 37, "ample": 60}
    arms = {name: {"grpo": {"token_budget": tokens}, "choice": {}} for name, tokens in budgets.items()}
    write_experiment(project, swatches() | {"arms": arms})
    run(project, events=(events := []))
    tokens = chosen(project, "mean_tokens")
    assert tokens["tight"] <= 37 < tokens["ample"] <= 60
    assert chosen(project, "accuracy") == pytest.approx({"impossible": 1 / 3, "tight": 2 / 3, "ample": 1})
    assert ["budget of 20" in event.text for event in events if "No choice meets" in event.text] == [True]


def test_where_one_mode_is_better_everywhere_it_is_taken_with_a_warning(project, swatches):
    experiment = swatches(["red"]) | {"choice": {}}
    experiment["grpo"]["think_price"] = 0.1
    write_experiment(project, experiment)
    run(project, events=(events := []))
    assert chosen(project, "skip_rate") == chosen(project, "accuracy") == {"ton": 1}
    assert any("will skip everything" in event.text for event in events)


def test_an_edit_that_does_not_follow_its_probe_falls_back_to_always_thinking(project, swatches, monkeypatch):
    write = SkipNeuron.write

    def backwards(self, target_N):
        write(self, -target_N if (target_N > 0).any() else target_N)

    monkeypatch.setattr(SkipNeuron, "write", backwards)
    write_experiment(project, swatches(["red", "green"]) | {"grpo": None, "choice": {}})
    run(project, events=(events := []))
    assert any("made to think on everything instead" in event.text for event in events)
    assert (chosen(project, "skip_rate", "choice"), chosen(project, "accuracy", "choice")) == ({"ton": 0}, {"ton": 1})
    assert artifact(project, "choice").metrics["skip_rate"] == 0


def test_an_edit_that_changes_other_tokens_is_taken_back(project, swatches, monkeypatch):
    write = Slot.write

    def leaking(self, gate_H, up_H, down_H):
        is_an_edit = gate_H.dtype == torch.float64
        write(self, -gate_H if is_an_edit else gate_H, up_H, down_H)

    monkeypatch.setattr(Slot, "write", leaking)
    write_experiment(project, swatches(["red", "green"]) | {"grpo": None, "choice": {}})
    run(project, events=(events := []))
    assert any("left as it is" in event.text for event in events)
    completions = "select mode, example_id, completion from predictions where \"checkpoint\" = '{}' order by all"
    assert sql(project, completions.format("choice")) == sql(project, completions.format("base")) != []


def test_a_model_that_sft_taught_learns_to_stop_as_well_as_to_skip(project, swatches):
    experiment = swatches(["red", "green"]) | {"grpo": None, "choice": {"stop": True, "max_loss": 0.2}}
    with (table := project.root / "data/t.csv").open() as file:
        header, *rows = csv.reader(file)
    endings = [".", ". So it is.", *[". So it is. And yes."] * 4]  # so that it knows how to close the block after each
    thoughts = (row[-1].title() + endings[n % 6] for n, row in enumerate(rows))
    write_csv(table, [[*header, "thought"], *([*row, thought] for row, thought in zip(rows, thoughts, strict=True))])
    experiment |= {"sft": {"steps": 120, "batch_size": 4, "learning_rate": 0.005}, "skip_sft": {"steps": 12}}
    write_experiment(project, experiment)
    run(project)
    stats = 'select "checkpoint", avg(correct::int), avg(stopped::int), max(thought_tokens) from predictions'
    found = sql(project, f"{stats} where mode = 'think' and \"checkpoint\" <> 'base' group by 1 order by 1")
    assert found == [("choice", 1, 1, len("Green.")), ("sft", 1, 0, len("Green. So it is. And yes."))]
    assert chosen(project, "skip_rate", "choice")["ton"] >= 0.5
    assert chosen(project, "accuracy", "choice") == {"ton": 1}
