import shutil
import subprocess

import pytest
import yaml

from tests.helpers import TON, PreemptedError, not_fresh, plan, run, stop_after, ton, write_experiment
from ton_pipeline.cli.gc import collect
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.garbage import Garbage
from ton_pipeline.runtime.runs import running


def draw(project, name, seed):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "scenes": 3, "seed": seed}}, name)
    run(project, name, stages=["dataset"])


def stored(project):
    return len(list(project.store.glob("dataset/*/"))), len(list(project.images.glob("*/*")))


def outputs(project):
    return sorted(project.store.glob("*/*/"))


def test_gc_shows_asks_and_removes_only_what_no_experiment_uses(project):
    for name, seed in (("exp", 0), ("other", 1), ("exp", 2)):
        draw(project, name, seed)
    project.checkpoint("old").parent.mkdir(parents=True)
    project.checkpoint("old").touch()
    declined = subprocess.run([TON, "gc"], cwd=project.root, input="n\n", capture_output=True, text=True)
    assert [line.split()[:2] for line in declined.stdout.splitlines()[2:5]] == [
        ["dataset", "1"],
        ["images", "3"],
        ["checkpoints", "1"],
    ]
    assert stored(project) == (3, 9)
    ton(project, "gc", "--yes")
    assert stored(project) == (2, 6)
    assert "dataset" not in not_fresh(project) | not_fresh(project, "other")
    assert "in use" in ton(project, "gc").stdout


def test_gc_refuses_while_a_run_is_under_way(project):
    draw(project, "exp", 0)
    with running(project), pytest.raises(TonError, match="is running"):
        collect(project, [], confirmed=True)


def move_the_table(project):
    return (project.root / "data/t.csv").rename(project.root / "t.csv"), project.root / "data/t.csv"


def move_the_images(project):
    (project.root / "data").rename(project.root / "away")
    (project.root / "data").mkdir()
    shutil.copy(project.root / "away/t.csv", project.root / "data")
    return project.root / "away", project.root / "data"


def move_the_model(project):
    return (project.root / "model").rename(project.root / "away"), project.root / "model"


def delete_the_file(project):
    return (file := project.experiments()["exp"]).rename(project.root / "away"), file


def break_the_file(project):
    moved = delete_the_file(project)
    write_experiment(project, "model: [")
    return moved


def point_at_other_data(project):
    away, file = delete_the_file(project)
    write_experiment(project, yaml.safe_load(away.read_text()) | {"dataset": {"source": "scenes"}})
    return away, file


@pytest.mark.parametrize(
    "accident", [move_the_table, move_the_images, move_the_model, delete_the_file, break_the_file, point_at_other_data]
)
def test_an_experiment_that_cannot_be_planned_protects_all_that_it_ever_made(project, finished, accident, capsys):
    before = outputs(project)
    assert len(list(project.store.glob("sft/*/"))) == 2
    away, home = accident(project)
    collect(project, [], confirmed=True)
    assert outputs(project) == before
    assert "All that exp made is kept" in capsys.readouterr().out
    shutil.rmtree(home, ignore_errors=True)
    away.replace(home)
    assert not_fresh(project) == set()
    collect(project, [], confirmed=True)
    assert (not_fresh(project), len(list(project.store.glob("sft/*/")))) == (set(), 1)


def test_forgetting_frees_what_a_deleted_experiment_made_and_no_other_uses(project, finished):
    write_experiment(project, finished | {"grpo": None, "evaluate": {"checkpoints": ["sft"]}}, "other")
    delete_the_file(project)
    with pytest.raises(TonError, match="Did you mean `exp`"):
        collect(project, ["exq"], confirmed=True)
    collect(project, ["exp"], confirmed=True)
    assert [folder.parent.name for folder in outputs(project) if (folder / "model").exists()] == ["sft"]
    assert not_fresh(project, "other") == {"predictions", "scores"}


def test_a_model_stays_while_its_missing_parent_may_come_out_the_same(project, finished):
    write_experiment(project, finished | {"thoughts": {"attempts": 9}})
    collect(project, [], confirmed=True)
    assert run(project) == ["exp/thoughts"]


def test_what_a_kill_left_behind_is_offered_and_a_needed_checkpoint_is_not(project, finished):
    write_experiment(project, finished | {"sft": {"steps": 4}, "execution": {"checkpoint_seconds": 0}})
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(1))
    folders = [project.store / "sft/a.draft", project.state / "runs/b", project.state / "trial-c"]
    files = [project.cache / "checkpoints/.d.draft", project.root / ".e.draft", project.images / "00/.f.draft"]
    for path in [*(folder / "half" for folder in folders), *files]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert sorted(Garbage(plan(project)).unused["leftovers"]) == sorted(folders + files)
    collect(project, [], confirmed=True)
    assert not any(path.exists() for path in folders + files)
    assert len(list(project.cache.glob("checkpoints/*.pt"))) == 1
