import os
import shutil

import pytest

from tests.helpers import artifact, nodes, not_fresh, picture, run, sql, states, tiny_experiment, write_experiment
from ton_pipeline.errors import TonError
from ton_pipeline.pipeline.materialize import materialize
from ton_pipeline.project import Project

AFTER_CORPUS = {"corpus", "sft", "grpo", "predictions", "scores"}


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny):
    project = Project(tmp_path_factory.mktemp("built"))
    experiment = tiny_experiment(project, tiny("smolvlm"))
    write_experiment(project, experiment)
    run(project)
    return project, experiment


@pytest.fixture
def experiment(built, project):
    """The settings of a finished project, which has been moved to `project`."""
    shutil.copytree(built[0].root, project.root, dirs_exist_ok=True)
    return built[1]


def test_a_moved_or_touched_project_is_fresh(project, experiment):
    for file in (project.root / "data").iterdir():
        os.utime(file)
    assert run(project) == []


def test_an_edit_reruns_exactly_its_descendants_and_reverting_reruns_nothing(project, experiment):
    versions = {node.stage: node.code_version for node in nodes(project)}
    write_experiment(project, experiment | {"corpus": {"dropout": 0.8}})
    assert not_fresh(project) == AFTER_CORPUS
    assert {node.stage for node in nodes(project) if node.code_version != versions[node.stage]} == AFTER_CORPUS
    assert states(project)["exp/ton/corpus"].reason == "corpus.dropout 0.5 → 0.8"
    assert {asset.rsplit("/")[-1] for asset in run(project)} == AFTER_CORPUS
    assert run(project) == []
    write_experiment(project, experiment)
    assert run(project) == []


def test_another_name_shares_the_work(project, experiment):
    write_experiment(project, experiment | {"arms": {"renamed": {}}}, "copy")
    assert run(project, "copy") == []
    assert sql(project, "select distinct experiment, arm from skip_stats order by 1") == [
        ("copy", "renamed"),
        ("exp", "ton"),
    ]


def test_new_pixels_under_an_old_name_make_the_dataset_stale(project, experiment):
    picture("other").save(project.root / "data" / "0.png")
    assert states(project)["exp/dataset"].reason == "the data files changed"
    assert run(project, stages=["dataset"]) == ["exp/dataset"]
    assert not_fresh(project) == AFTER_CORPUS | {"thoughts"}


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda folder: (folder / "steps.parquet").write_bytes(b"")])
def test_a_deleted_or_cut_output_is_rebuilt_to_the_same_bytes(project, experiment, damage):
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
def test_editing_a_users_file_makes_the_right_assets_stale(project, experiment, override, stale):
    own = project.root / "own.py"
    own.write_text(
        "def ask(example):\n    return example.question\n\n\ndef brevity(completion, example):\n    return 7\n"
    )
    write_experiment(project, experiment | {key: experiment.get(key, {}) | value for key, value in override.items()})
    run(project)
    assert (sql(project, "select min(reward) from rollouts")[0][0] >= 7) == ("grpo" in override)
    own.write_text(own.read_text().replace("7", "8"))
    assert not_fresh(project) == stale


def test_a_users_own_source_and_answer_kind(project, experiment):
    (project.root / "own.py").write_text(
        "from ton_pipeline import Row\n\n"
        "def read(path, question):\n"
        "    for n in range(4):\n"
        "        yield Row([path / f'{n}.png'], question, 'x', split='test', columns={'n': n})\n\n"
        "def anything(answer, gold):\n"
        "    return True\n"
    )
    dataset = {"source": "own.py:read", "kind": "own.py:anything", "path": "data", "question": "Well?"}
    write_experiment(
        project, experiment | {"dataset": dataset, "sft": None, "grpo": None, "evaluate": {"max_tokens": 8}}
    )
    run(project)
    assert sql(project, "select any_value(question), sum(n) from examples") == [("Well?", 6)]
    assert sql(project, "select bool_and(correct = not truncated) from predictions where mode = 'direct'") == [(True,)]
    (project.root / "own.py").write_text((project.root / "own.py").read_text() + "# edited\n")
    assert not_fresh(project) == {"dataset", "predictions", "scores"}
