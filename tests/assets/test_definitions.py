import os
import subprocess
import sys

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

from tests.helpers import plan, save_pictures, sql, tiny_experiment, ton, write_experiment
from ton_assets.graph import build_definitions
from ton_assets.launch import dagster_home
from ton_assets.previews import escape
from ton_pipeline.project import recipes
from ton_pipeline.results.report.pictures import chart


def stale_in_dagster(project):
    graph = build_definitions(plan(project)).resolve_asset_graph()
    with dg.DagsterInstance.from_config(str(dagster_home(project))) as instance:
        resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
        return {key.path[-1] for key in graph.get_all_asset_keys() if resolver.get_status(key) != StaleStatus.FRESH}


def test_every_recipe_loads_with_descriptions_beside_a_broken_file(project):
    for recipe in recipes():
        project.init(recipe)
    write_experiment(project, "model: [", "broken")
    definitions = build_definitions(plan(project))
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    assert all(spec.description for spec in specs)
    assert {dg.AssetKey(["BROKEN_FILES", "broken_yaml"]), dg.AssetKey(["smoke", "ton", "grpo"])} < {
        spec.key for spec in specs
    }


def test_dagster_marks_exactly_the_descendants_of_an_edit(project, finished):
    ton(project, "run", "exp")
    assert stale_in_dagster(project) == set()

    write_experiment(project, finished | {"corpus": {"dropout": 0.8}})
    assert stale_in_dagster(project) == {"corpus", "sft", "grpo", "predictions", "scores", "report"}
    ton(project, "run", "exp", "--until", "corpus")
    assert stale_in_dagster(project) == {"sft", "grpo", "predictions", "scores", "report"}
    assert sql(project, "select stage from artifacts") == [("dataset",), ("thoughts",), ("corpus",)]


def test_text_stays_text_in_a_preview():
    assert escape("![x](y) <b>|\n") == r"\!\[x\]\(y\) \<b\>\|⏎"


@pytest.mark.slow
def test_a_run_is_of_the_job_that_the_ui_launches_and_shows_whole_steps_and_short_numbers(project, finished):
    ton(project, "run", "exp", "--until", "sft")
    command = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", "ton_assets.definitions"]
    home = {"DAGSTER_HOME": str(dagster_home(project))}
    subprocess.run([*command, "--select", "exp/ton/sft"], cwd=project.root, env=os.environ | home, check=True)
    with dg.DagsterInstance.from_config(home["DAGSTER_HOME"]) as instance:
        runs = instance.get_runs()
        assert [run.job_name for run in runs] == ["__ASSET_JOB"] * 2
        assert all(
            any("multiprocess executor" in e.user_message + e.message for e in instance.all_logs(run.run_id))
            for run in runs
        )
        made = instance.get_latest_materialization_event(dg.AssetKey(["exp", "ton", "sft"])).asset_materialization
    assert len(str(made.metadata["loss"].value)) <= 6


@pytest.mark.slow
def test_a_run_that_was_planned_with_the_wrong_baseline_trains_nothing(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("qwen3_vl_thinking"), report={}))
    ton(project, "run", "exp", "--until", "dataset")
    command = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", "ton_assets.definitions"]
    env = os.environ | {"DAGSTER_HOME": str(dagster_home(project))}
    selection = ["--select", "exp/thoughts,exp/always-think/corpus,exp/always-think/sft"]
    done = subprocess.run([*command, *selection], cwd=project.root, env=env, capture_output=True, text=True)
    assert done.returncode and "was planned before its model's chat template" in done.stderr
    assert sql(project, "select stage from artifacts") == [("dataset",)]
    assert plan(project).reports["exp"].baseline == "original"


def test_an_axis_of_steps_has_whole_numbers(monkeypatch):
    ticks = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: ticks.extend(self.axes[0].get_xticks())
    )
    for steps in (1, 2, 3):
        chart({"loss": [(step + 1, 0.5) for step in range(steps)]}, "step", "loss")
    assert ticks and all(tick == round(tick) for tick in ticks)


# Each experiment's source waits for the other's.
MEETING = """
import time
from ton_pipeline import Row

def meet(path, name):
    (path.parent / f"arrived-{name}").touch()
    for _ in range(600):
        if len(list(path.parent.glob("arrived-*"))) == 2:
            return [Row([path / "0.png"], "What?", "it")]
        time.sleep(0.1)
"""


@pytest.mark.slow
def test_with_several_gpus_steps_run_side_by_side(project):
    save_pictures(project.root / "data", 1)
    (project.root / "own.py").write_text(MEETING)
    driver = project.root / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 9.0; echo 9.0")
    driver.chmod(0o755)
    write_experiment(project, {"model": "a/b", "dataset": {"source": "own.py:meet", "path": "data"}}, "one")
    write_experiment(project, {"parts": {n: {"extends": "one", "dataset": {"name": n}} for n in "ab"}})
    env = os.environ | {"PATH": f"{project.root}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert ton(project, "run", "exp", "--until", "dataset", env=env).stderr.count("✓") == 2
