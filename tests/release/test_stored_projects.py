"""A project or an export that an earlier version wrote opens whole."""

from pathlib import Path

import pytest

import ton_pipeline
from tests.helpers import nodes, run, sql, states, ton, write_experiment
from tests.release.stored import edit_experiment, files_under, read_again, read_experiment, unpack
from tests.serving.exports import in_process, user_turn, with_the_card
from ton_pipeline import machine
from ton_pipeline.cli.export import export_arm, show_report
from ton_pipeline.cli.gc import collect
from ton_pipeline.data.examples import image_path
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.warehouse.query import query
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.runtime.store.files import read_json, write_json

WITH_EXPORTS = ["format-1", "project-38717cb"]
TRAINING = ("thoughts", "corpus", "sft", "grpo")
# An arm with a price is trained in another way now. No other training may be stale.
STALE = {
    "project-54aacca": set(),
    "format-1": {f"exp/ton/{stage}" for stage in ("corpus", "sft", "grpo")},
    # Its corpus and its SFT are now those of `always-think`, which are stored.
    "project-38717cb": {"exp/routed/grpo"},
}
NOT_OUTPUTS = ("verdicts", "experiments", "out_of_date", "artifacts")


def stored_assets(project):
    history = project.state / "history"
    return {file.relative_to(history).with_suffix("").as_posix() for file in history.rglob("*.json")} - {"exp/report"}


def stored_and_not_fresh(project, stages):
    """Assets that are new in this version, such as a default baseline's, are missing and do not count."""
    found = states(project)
    assets = (asset for asset in stored_assets(project) if asset.rpartition("/")[2] in stages)
    return {asset for asset in assets if found[asset].state != "fresh"}


def evaluated(project):
    columns = "image_hash, question, mode, completion"
    rows = sql(project, f"select {columns} from final_predictions join examples using (example_id) where arm = 'ton'")
    return sorted((str(image_path(project, image)), *rest) for image, *rest in rows)


@pytest.mark.parametrize("name", STALE)
def test_all_scores_are_stale_and_only_priced_arms_are_trained_again(project, name):
    assert stored_and_not_fresh(read_again(unpack(name, project)), TRAINING) == STALE[name]
    scores = [status for asset, status in states(project).items() if asset.endswith("/scores")]
    reasons = [status.reason for status in scores if status.asset in stored_assets(project)]
    assert reasons and all("the scorer changed" in reason for reason in reasons)


@pytest.mark.parametrize("name", STALE)
def test_a_rebuilt_warehouse_has_every_row(project, name):
    unpack(name, project)
    tables = sql(project, "select table_name from duckdb_tables() where schema_name = 'main'")
    before = {table: query(project, f"from {table}") for (table,) in tables if table not in NOT_OUTPUTS}
    assert all(before[table].rows for table in ("examples", "rollouts", "predictions", "training_steps"))
    project.warehouse.unlink()
    publish(project)
    for table, old in before.items():
        columns = ", ".join(f'"{column}"' for column in old.columns)
        kept = sql(project, f"select {columns} from history.{table}")
        assert [row for row in old.rows if row not in kept] == [], table
    assert sql(project, "select count(*) from predictions") == [(0,)]


def test_without_skip_sft_an_arm_with_a_choice_keeps_its_training(project):
    edit_experiment(unpack("project-38717cb", project), skip_sft=None)
    assert stored_and_not_fresh(read_again(project), TRAINING) == set()


def test_a_stored_arm_is_reported_exported_and_evaluated_as_it_was(project):
    experiment = read_experiment(unpack("project-38717cb", project))
    before = evaluated(project)
    arms = {arm: keys for arm, keys in experiment["arms"].items() if arm != "routed"}
    edit_experiment(project, arms=arms)
    assert not [asset for asset in run(project) if asset.endswith(TRAINING)]
    project.report("exp").unlink()
    show_report(project, "exp")
    assert "always-think" in project.report("exp").read_text()
    export_arm(project, "exp", project.root / "again", "ton", None)
    weights = [(project.root / folder / "model.safetensors").read_bytes() for folder in ("export", "again")]
    assert weights[0] == weights[1]

    edit_experiment(project, evaluate=experiment["evaluate"] | {"timed": 0})
    assert run(project)[0] == "exp/ton/predictions"
    assert evaluated(project) == before != []


@pytest.mark.parametrize("name", WITH_EXPORTS)
def test_an_export_answers_as_it_did(project, name):
    rows = evaluated(unpack(name, project))
    model = ton_pipeline.Model(project.root / "export")
    replies = [model.ask(image, question, mode).completion for image, question, mode, _ in rows]
    assert replies == [row[3] for row in rows] != []


@pytest.mark.parametrize("name", WITH_EXPORTS)
def test_the_program_in_its_card_answers_as_it_did(project, name):
    rows = [row for row in evaluated(unpack(name, project)) if row[2] != "auto"][:4]
    assert with_the_card(project.root / "export", 0, rows) == [row[3] for row in rows] != []


@pytest.mark.parametrize("name", WITH_EXPORTS)
def test_an_export_is_served_with_bare_questions_and_left_as_it_is(project, name):
    export = unpack(name, project).root / "export"
    before, rows, answer = files_under(export), evaluated(project), in_process(export)
    replies = [answer(messages=[user_turn(Path(image), question)], mode=mode) for image, question, mode, _ in rows]
    assert [reply["choices"][0]["message"]["completion"] for reply in replies] == [row[3] for row in rows] != []
    assert files_under(export) == before


def test_a_newer_store_is_refused_by_name_and_left_alone(project):
    write_json(unpack("project-38717cb", project).store / "format.json", 99)
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes"}})
    before = files_under(project.store), project.warehouse.read_bytes()
    for command in (["status"], ["run", "exp"], ["gc", "--yes"], ["report", "exp"], ["export", "exp", "new"]):
        assert "has store format 99" in ton(project, *command, check=False).stderr
    assert (files_under(project.store), project.warehouse.read_bytes()) == before


def test_a_newer_export_is_refused_by_name(project):
    file = unpack("project-38717cb", project).root / "export/ton.json"
    write_json(file, read_json(file) | {"format": 99})
    with pytest.raises(ton_pipeline.TonError, match="format 99"):
        ton_pipeline.Model(file.parent)


def test_the_oldest_project_runs_without_training_and_keeps_its_groups(project):
    assets = stored_assets(unpack("project-54aacca", project))
    trained = [node for node in nodes(read_again(project)) if node.asset in assets and node.stage.name in TRAINING]
    assert [materialize(project, node, print)[1] for node in trained] == [False] * 4
    publish(project)
    assert sql(project, "select count(distinct group_id) from example_groups") == [(6,)]


def test_the_oldest_project_stays_whole_on_another_machine_and_under_gc(project, monkeypatch):
    monkeypatch.setattr(machine, "best_precision", lambda: "bfloat16")
    monkeypatch.setattr(machine, "best_engine", lambda: "vllm")
    sft = read_experiment(unpack("project-54aacca", project))["sft"]
    edit_experiment(project, sft=sft | {"examples_per_pass": 1}, report={"baseline": False})
    assert not [asset for asset in run(project) if asset.endswith(TRAINING)]
    show_report(project, "exp")
    (project.root / "data").rename(project.root / "away")
    collect(project, [], confirmed=True)
    publish(project)
    made = "select distinct experiment, seed, parameters->>'$.corpus.dropout' from history.rollouts order by all"
    assert sql(project, made) == [("exp", 3, "0.5"), (None, None, "0.2")]
    assert "This page is out of date" in project.report("exp").read_text()
    (project.root / "away").rename(project.root / "data")
    collect(project, [], confirmed=True)
    assert (run(project), sql(project, made)) == ([], [("exp", 3, "0.5")])
    assert "out of date" not in project.report("exp").read_text()
