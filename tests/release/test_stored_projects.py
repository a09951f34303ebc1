"""A project that any release wrote opens whole."""

import tarfile
import tempfile
from pathlib import Path

import pytest
import yaml

import ton_pipeline
from tests.helpers import not_fresh, run, sql, ton, write_experiment
from tests.serving.exports import bare_asker, evaluated, with_the_card
from ton_pipeline import machine
from ton_pipeline.cli.gc import collect
from ton_pipeline.data.examples import image_path
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.warehouse.query import query
from ton_pipeline.runtime.store.artifacts import FORMAT, FORMAT_FILE
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.serving.servers import server_for
from ton_pipeline.stages import STAGES


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, project, monkeypatch):
    """Only a stage's raised version may make an output stale, so the versions are held at the stored ones."""
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(project.root, filter="data")
    for manifest in map(read_json, project.store.glob("*/*/manifest.json")):
        monkeypatch.setattr(type(STAGES[manifest["stage"]]), "version", manifest["parameters"]["version"])
    return project


def test_nothing_is_stale_and_a_rebuilt_warehouse_has_every_row(stored):
    tables = sql(stored, "select table_name from duckdb_tables() where table_name != 'verdicts'")
    before = {name: query(stored, f"from {name} order by all") for (name,) in tables}
    assert len(sql(stored, "from skip_stats")) == 20
    assert not_fresh(stored) == set()
    stored.warehouse.unlink()
    assert run(stored) == []
    for name, result in before.items():
        columns = ", ".join(f'"{column}"' for column in result.columns)
        assert sql(stored, f"select {columns} from {name} order by all") == result.rows, name


def test_its_checkpoints_and_its_export_answer_as_they_did(stored):
    asked = "select image_hash, question, mode, completion from final_predictions join examples using (example_id)"
    before = sorted(sql(stored, asked))
    experiment = yaml.safe_load(stored.experiments()["exp"].read_text())
    experiment["evaluate"]["timed"] = 0
    write_experiment(stored, experiment)
    assert run(stored)[0] == "exp/ton/predictions"
    assert sorted(sql(stored, asked)) == before
    model = ton_pipeline.Model(stored.root / "export")
    replies = [model.ask(image_path(stored, image), question, mode) for image, question, mode, _ in before]
    assert [reply.completion for reply in replies] == [row[-1] for row in before] != []


def test_the_program_in_its_card_answers_as_it_did(stored):
    rows = [row for row in evaluated(stored) if row[2] != "auto"][:4]
    assert with_the_card(stored.root / "export", 0, rows) == [row[3] for row in rows] != []


def test_its_export_is_served_with_bare_questions_and_left_as_it_is(stored, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(stored.root))
    before = {file: file.read_bytes() for file in (stored.root / "export").iterdir()}
    server = server_for(stored.root / "export", "transformers", 8000, None)
    ask = bare_asker(server.working_folder / server.name)
    rows = [row for row in evaluated(stored) if row[2] == "auto"]
    assert [ask(image, question) for image, question, *_ in rows] == [row[3] for row in rows] != []
    assert {file: file.read_bytes() for file in (stored.root / "export").iterdir()} == before


def test_a_newer_store_is_refused_by_name_and_left_alone(stored):
    assert read_json(stored.store / FORMAT_FILE) <= FORMAT
    write_json(stored.store / FORMAT_FILE, 99)
    write_experiment(stored, {"model": "a/b", "dataset": {"source": "scenes"}})
    before = {file: file.read_bytes() for file in [stored.warehouse, *stored.store.rglob("*")] if file.is_file()}
    for command in (["status"], ["run", "exp"], ["gc", "--yes"], ["report", "exp"], ["export", "exp", "new"]):
        assert "has store format 99" in ton(stored, *command, check=False).stderr
    assert {file: file.read_bytes() for file in before} == before


def test_a_newer_export_is_refused_by_name(stored):
    file = stored.root / "export/ton.json"
    write_json(file, read_json(file) | {"format": 99})
    with pytest.raises(ton_pipeline.TonError, match="format 99"):
        ton_pipeline.Model(file.parent)


@pytest.fixture
def released(project):
    """Made by `ton run` of 54aacca on a CPU, with a dropout of 0.2 and then 0.5. Its micro-batches are its own."""
    with tarfile.open(Path(__file__).with_name("project-54aacca.tar.xz")) as archive:
        archive.extractall(project.root, filter="data")
    return project


def test_a_project_of_the_first_release_runs_without_training(released):
    tables = [name for (name,) in sql(released, "select table_name from duckdb_tables()")]
    before = {name: query(released, f"from {name} order by all") for name in tables if name != "verdicts"}
    outputs = sorted(released.store.glob("*/*/"))
    assert ton(released, "run", "exp").stderr.count("from the store") == 7
    assert sorted(released.store.glob("*/*/")) == outputs
    for name, result in before.items():
        columns = ", ".join(f'"{column}"' for column in result.columns)
        assert sql(released, f"select {columns} from {name} order by all") == result.rows, name
    assert sql(released, "select count(distinct group_id) from example_groups") == [(6,)]


def test_it_stays_whole_on_another_machine_and_under_gc(released, monkeypatch):
    monkeypatch.setattr(machine, "best_precision", lambda: "bfloat16")
    monkeypatch.setattr(machine, "best_engine", lambda: "vllm")
    experiment = yaml.safe_load(released.experiments()["exp"].read_text())
    experiment["sft"]["examples_per_pass"] = 1
    write_experiment(released, experiment)
    (released.root / "data").rename(released.root / "away")
    collect(released, [], confirmed=True)
    publish(released)
    made = "select distinct experiment, seed, parameters->>'$.corpus.dropout' from history.rollouts order by all"
    assert sql(released, made) == [("exp", 3, "0.5"), (None, None, "0.2")]
    assert "This page is out of date" in released.report("exp").read_text()
    (released.root / "away").rename(released.root / "data")
    collect(released, [], confirmed=True)
    assert (run(released), sql(released, made)) == ([], [("exp", 3, "0.5")])
    assert "out of date" not in released.report("exp").read_text()
