"""A damaged or unwritable project recovers, or says in one line what to do."""

import ctypes
import os
import shutil
import subprocess

import pytest

from tests.helpers import TON, PreemptedError, artifact, not_fresh, run, sql, states, stop_after, ton, write_experiment
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.project import Project


def cut(file, size=20):
    file.write_bytes(file.read_bytes()[:size])


@pytest.mark.parametrize("damage", [os.unlink, cut])
def test_a_lost_image_makes_the_dataset_missing_and_costs_no_training(project, finished, damage):
    damage(next(project.images.glob("*/*.png")))
    assert states(project)["exp/dataset"].state == "missing"
    assert run(project) == ["exp/dataset"]
    assert not_fresh(project) == set()


def test_a_cut_manifest_costs_only_its_output(project, finished):
    cut(artifact(project, "corpus").folder / "manifest.json")
    assert run(project) == ["exp/ton/corpus"]


def test_every_other_file_may_be_cut(project, finished):
    files = [file for folder in ("cache", "history") for file in (project.state / folder).rglob("*") if file.is_file()]
    for file in [*files, *project.state.glob("*.json"), project.store / "format.json", project.store / "owners.json"]:
        cut(file, file.stat().st_size // 2)
    cut(project.warehouse, 5000)
    with pytest.raises(TonError, match="`ton run EXPERIMENT` builds it"):
        sql(project, "from skip_stats")
    shutil.rmtree(project.store / "predictions")
    assert run(project) == ["exp/ton/predictions"]
    assert len(sql(project, "from skip_stats")) == 3


def test_cut_pins_are_named_and_nothing_is_removed(project, finished):
    cut(project.store / "pins.json")
    assert ton(project, "gc", "--yes", check=False).stderr.startswith(f"Error: {project.store}/pins.json is damaged.")


def test_a_cut_checkpoint_starts_its_stage_again(project, finished):
    write_experiment(project, finished | {"sft": {"steps": 3}, "execution": {"checkpoint_seconds": 0}})
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(1))
    cut(next(project.cache.glob("checkpoints/*.pt")), 5000)
    assert run(project, stages=["sft"], events=(events := [])) == ["exp/ton/sft"]
    assert any("is damaged, so training starts from its first step" in event.text for event in events)


def test_a_read_only_project_can_be_read_and_says_why_it_cannot_run(project, finished):
    def bound_by_permissions():
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(24, 1)  # PR_CAPBSET_DROP, CAP_DAC_OVERRIDE

    write_experiment(project, finished | {"corpus": {"dropout": 0.9}})
    commands = [["status"], ["sql", "from skip_stats"], ["run", "exp"], ["gc", "--yes"], ["report", "exp"]]
    options = {"cwd": project.root, "capture_output": True, "text": True, "preexec_fn": bound_by_permissions}
    subprocess.run(["chmod", "-R", "a-w", project.root], check=True)
    try:
        done = [subprocess.run([TON, *command], **options) for command in commands]
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.root], check=True)
    assert [each.returncode for each in done] == [0, 0, 1, 1, 1]
    assert all(each.stderr.startswith("Error: You may not") and each.stderr.count("\n") == 1 for each in done[2:])


def test_a_question_mark_in_the_path_is_named(tmp_path):
    project = Project(tmp_path / "why?")
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "scenes": 2}})
    assert "Rename the folder that has a `?`" in ton(project, "run", "exp", "--until", "dataset", check=False).stderr
    assert list(tmp_path.iterdir()) == [project.root]


@pytest.mark.parametrize("text", ["[Errno 28] No space left on device", "(sqlite3) database or disk is full"])
def test_each_librarys_full_disk_gets_the_remedy(text):
    assert "is full. Free some" in advice_for(RuntimeError(text), "the project")
