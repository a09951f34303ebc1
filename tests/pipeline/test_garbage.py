import subprocess

from filelock import FileLock

from tests.helpers import TON, not_fresh, run, ton, write_experiment


def draw(project, name, seed):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "scenes": 3, "seed": seed}}, name)
    run(project, name, stages=["dataset"])


def stored(project):
    return len(list(project.store.glob("dataset/*/"))), len(list(project.images.glob("*/*")))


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


def test_gc_refuses_while_a_stage_runs_or_an_experiment_is_broken(project):
    draw(project, "exp", 0)
    with FileLock(project.store / "dataset" / "any.lock"):
        assert "is running" in ton(project, "gc", "--yes", check=False).stderr
    write_experiment(project, "model: [")
    assert "Mend it first" in ton(project, "gc", "--yes", check=False).stderr
    assert stored(project) == (1, 3)
