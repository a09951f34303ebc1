"""An upgrade corrects what an earlier release scored, and trains no model again whose data and rewards still hold."""

import functools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import artifact, nodes, sql, states
from tests.release.stored import edit_experiment, read_again, read_experiment, unpack
from ton_pipeline.cli.gc import collect
from ton_pipeline.results.publishing import publish
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.runtime.store.artifacts import Store
from ton_pipeline.runtime.store.equality import same_data
from ton_pipeline.runtime.store.files import write_json


@pytest.fixture
def stored(project):
    unpack("project-38717cb", project)
    edit_experiment(project, arms={"ton": {}, "always-think": read_experiment(project)["arms"]["always-think"]})
    return read_again(project)


def rewrite(output, table, edit):
    """As if the earlier release had written the table so."""
    file = output.folder / f"{table}.parquet"
    old = pq.read_table(file)
    pq.write_table(pa.Table.from_pylist(edit(old.to_pylist()), old.schema), file)
    files = output.manifest["files"] | {file.name: file.stat().st_size}
    write_json(output.folder / "manifest.json", output.manifest | {"files": files})


def outputs(project, stage):
    return Store(project.store).outputs_of(stage)


def test_a_wrong_score_is_corrected_and_stays_in_the_history(stored):
    marked = {"completion": "misgraded", "correct": True}
    for scores in outputs(stored, "scores"):
        rewrite(scores, "scores", lambda rows: [rows[0] | marked, *rows[1:]])
    wanted = next(node for node in nodes(stored) if node.asset == "exp/ton/scores")
    computed = {node.stage.name for node in wanted.lineage() if materialize(stored, node, lambda event: None)[1]}
    assert "scores" in computed and computed <= {"predictions", "scores"}
    publish(stored)
    counts = "select count(*) > 0, count_if(completion = 'misgraded') from {} where arm = 'ton'"
    assert sql(stored, counts.format("predictions")) == [(True, 0)]
    assert sql(stored, counts.format("history.predictions")) == [(True, 1)]


def test_a_model_whose_rewards_hold_stays_fresh_and_is_kept(stored):
    collect(stored, [], confirmed=True)
    assert {states(stored)[f"exp/ton/{stage}"].state for stage in ("corpus", "sft", "grpo")} == {"fresh"}


def test_a_dataset_that_a_newer_library_writes_in_other_bytes_keeps_its_models(project, monkeypatch):
    (old,) = outputs(unpack("project-38717cb", project), "dataset")
    monkeypatch.setattr(pq, "write_table", functools.partial(pq.write_table, compression="zstd"))
    new = artifact(read_again(project), "dataset")
    assert len({(each.folder / "examples.parquet").read_bytes() for each in (old, new)}) == 2
    assert states(project)["exp/ton/grpo"].state == "fresh"


def test_a_model_that_was_trained_on_a_wrong_reward_is_stale(stored):
    for grpo in outputs(stored, "grpo"):
        rewrite(grpo, "rollouts", lambda rows: [rows[0] | {"correct": not rows[0]["correct"]}, *rows[1:]])
    found = states(stored)
    assert found["exp/ton/sft"].state == "fresh"
    assert (found["exp/ton/grpo"].state, found["exp/ton/grpo"].reason) == ("stale", "the scorer changed")


def test_thoughts_are_stale_only_where_the_scorer_picked_them(stored):
    assert states(stored)["exp/thoughts"].state == "fresh"
    (thoughts,) = outputs(stored, "thoughts")
    write_json(
        thoughts.folder / "manifest.json", thoughts.manifest | {"figures": thoughts.metrics | {"own_samples": 9}}
    )
    assert "the scorer changed" in states(stored)["exp/thoughts"].reason

    # They come out the same, so the models that learned them stay.
    assert materialize(stored, nodes(stored)[1], lambda event: None)[1]
    assert states(stored)["exp/ton/sft"].state == "fresh"


@pytest.mark.parametrize(
    ("columns", "same"),
    [
        ({"answer": ["1", "2"], "history": [[], None]}, True),
        ({"answer": ["1", "3"]}, False),
        ({"answer": ["1", "2"], "history": [["Hello"], None]}, False),
    ],
)
def test_a_table_that_is_written_again_is_the_same_if_its_rows_are(tmp_path, columns, same):
    for name, content, compression in (("old", {"answer": ["1", "2"]}, "snappy"), ("new", columns, "zstd")):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table(content), tmp_path / name / "examples.parquet", compression=compression)
    (tmp_path / "new" / "notes.txt").touch()
    assert same_data(tmp_path / "new", tmp_path / "old", ["notes.txt"]) == same
