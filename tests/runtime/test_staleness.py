import os
import shutil

import pytest

from tests.helpers import (
    PreemptedError,
    artifact,
    nodes,
    not_fresh,
    picture,
    run,
    sql,
    states,
    stop_after,
    write_experiment,
)
from ton_pipeline import machine
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.cli.gc import collect
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.materialize import materialize

AFTER_CORPUS = {"corpus", "sft", "grpo", "predictions", "scores"}


def test_a_moved_or_touched_project_is_fresh(project, finished):
    for file in (project.root / "data").iterdir():
        os.utime(file)
    assert run(project) == []


def test_an_edit_reruns_exactly_its_descendants_and_reverting_reruns_nothing(project, finished):
    versions = {node.stage.name: node.code_version for node in nodes(project)}
    write_experiment(project, finished | {"corpus": {"dropout": 0.8}})
    assert not_fresh(project) == AFTER_CORPUS
    assert {
        node.stage.name for node in nodes(project) if node.code_version != versions[node.stage.name]
    } == AFTER_CORPUS
    assert states(project)["exp/ton/corpus"].reason == "corpus.dropout 0.5 → 0.8"
    assert {asset.rsplit("/")[-1] for asset in run(project)} | {
        "scores"
    } == AFTER_CORPUS  # the completions may be the same
    assert run(project) == []
    write_experiment(project, finished)
    assert run(project) == []


def test_another_name_shares_the_work(project, finished):
    write_experiment(project, finished | {"arms": {"renamed": {}}}, "copy")
    assert run(project, "copy") == []
    assert sql(project, "select distinct experiment, arm from skip_stats order by 1") == [
        ("copy", "renamed"),
        ("exp", "ton"),
    ]


def test_new_pixels_under_an_old_name_make_the_dataset_stale(project, finished):
    picture("other").save(project.root / "data" / "0.png")
    assert states(project)["exp/dataset"].reason == "the data files changed"
    assert run(project, stages=["dataset"]) == ["exp/dataset"]
    assert not_fresh(project) == AFTER_CORPUS | {"thoughts"}


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda folder: (folder / "steps.parquet").write_bytes(b"")])
def test_a_deleted_or_cut_output_is_rebuilt_to_the_same_bytes(project, finished, damage):
    damage(artifact(project, "sft").folder)
    assert states(project)["exp/ton/sft"].state == "missing"
    with pytest.raises(TonError, match="needs exp/ton/sft"):
        materialize(project, nodes(project)[4], print)
    assert run(project) == ["exp/ton/sft"]


@pytest.mark.parametrize(
    ("override", "stale"),
    [
        ({"thoughts": {"template": "own.py:ask"}}, AFTER_CORPUS | {"thoughts"}),
        ({"prompt": {"template": "own.py:ask"}}, AFTER_CORPUS - {"corpus"}),
        ({"grpo": {"rewards": ["own.py:brevity"]}}, {"grpo", "predictions", "scores"}),
    ],
)
def test_editing_a_users_file_makes_the_right_assets_stale(project, finished, override, stale):
    own = project.root / "own.py"
    own.write_text(
        "def ask(example):\n    return example.question\n\n\ndef brevity(completion, example):\n    return 7\n"
    )
    write_experiment(project, finished | {key: finished.get(key, {}) | value for key, value in override.items()})
    run(project)
    assert (sql(project, "select min(reward) from rollouts")[0][0] >= 7) == ("grpo" in override)
    own.write_text(own.read_text().replace("7", "8"))
    assert not_fresh(project) == stale


def test_a_users_own_source_and_answer_kind(project, finished):
    (project.root / "own.py").write_text(
        "from ton_pipeline import Row\n\n"
        "def read(path, question):\n"
        "    for n in range(4):\n"
        "        yield Row([path / f'{n}.png'], question, 'x', split='test', columns={'n': n})\n\n"
        "def anything(answer, gold):\n"
        "    return True\n"
    )
    dataset = {"source": "own.py:read", "kind": "own.py:anything", "path": "data", "question": "Well?"}
    write_experiment(project, finished | {"dataset": dataset, "sft": None, "grpo": None, "evaluate": {"max_tokens": 8}})
    run(project)
    assert sql(project, "select any_value(question), sum(n) from examples") == [("Well?", 6)]
    assert sql(project, "select bool_and(correct = not truncated) from predictions where mode = 'direct'") == [(True,)]
    (project.root / "own.py").write_text((project.root / "own.py").read_text() + "# edited\n")
    assert not_fresh(project) == {"dataset", "predictions", "scores"}


def test_auto_keeps_what_it_first_resolved_to(project, finished, monkeypatch):
    monkeypatch.setattr(machine, "best_precision", lambda: "float32")
    write_experiment(project, finished := finished | {"precision": "auto"})
    assert run(project) == []
    monkeypatch.setattr(machine, "best_precision", lambda: "bfloat16")
    monkeypatch.setattr(machine, "best_engine", lambda: "vllm")
    collect(project, [], confirmed=True)
    assert not_fresh(project) == set()
    assert "`precision: auto` has meant float32 since exp first ran" in "".join(preflight(project, nodes(project)))
    write_experiment(project, finished, "new")
    assert (nodes(project, "new")[1].params.precision, nodes(project, "new")[1].params.engine) == ("bfloat16", "vllm")
    write_experiment(project, finished | {"precision": "bfloat16"})
    assert states(project)["exp/thoughts"].reason == 'precision "float32" → "bfloat16"'


def test_keys_that_only_trade_memory_for_time_make_nothing_stale(project, finished):
    versions = [node.code_version for node in nodes(project)]
    finished["sft"] |= {"examples_per_pass": 1, "trl": {"activation_checkpointing": True}}
    finished["grpo"] |= {"prompts_per_pass": 2, "trl": {"activation_checkpointing": False}}
    finished["evaluate"] |= {"batch_size": 1}
    write_experiment(project, finished)
    assert (not_fresh(project), [node.code_version for node in nodes(project)]) == (set(), versions)


def test_a_smaller_micro_batch_goes_on_from_the_checkpoint(project, finished):
    finished |= {"sft": {"steps": 4, "batch_size": 4}, "execution": {"checkpoint_seconds": 0}}
    write_experiment(project, finished)
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(2))
    write_experiment(project, finished | {"sft": finished["sft"] | {"examples_per_pass": 1}})
    run(project, stages=["sft"], events=(events := []))
    assert [event.done for event in events if event.text == "steps"] == [2, 3, 4]
