from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import dagster as dg
import pytest
import yaml

from tests.helpers import nodes, not_fresh, plan, run, tiny_experiment, ton, write_csv, write_experiment
from ton_assets.launch import dagster_home
from ton_pipeline.capacity.trial import HELD_OUT, Trial, draw_sample, scratch_project, shortened, working_seconds
from ton_pipeline.data.examples import read_examples
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.project import recipes
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.stages.baseline import with_pinned_baseline


def examples(**images):
    """Three questions on each image of each split."""
    return [
        Example(f"{split}-{image}-{n}", split, (Path(f"{split}-{image}.png"),), "?", "1", "number")
        for split, count in images.items()
        for image in range(count)
        for n in range(3)
    ]


def test_the_held_out_rows_are_on_images_that_are_neither_trained_on_nor_in_the_test_split():
    sample = draw_sample([], examples(train=20, validation=20, test=50), 1000, only_timed=False)
    assert Counter(each.split for each in sample) == {"train": 30, "validation": 32, HELD_OUT: 30 + 27}
    held_out = {each.images for each in sample if each.split == HELD_OUT}
    assert held_out.isdisjoint(each.images for each in sample if each.split != HELD_OUT)
    assert not any(each.example_id.startswith("test") for each in sample)


def test_with_only_test_rows_a_trial_runs_and_a_probe_is_refused():
    assert len(draw_sample([], examples(test=5), 8, only_timed=True)) == 8
    with pytest.raises(TonError, match="never sees the test split"):
        draw_sample([], examples(test=5), 8, only_timed=False)


def test_a_probe_holds_out_only_rows_with_a_gold():
    rows = [replace(each, answer="1" * (n % 3 == 0)) for n, each in enumerate(examples(train=40))]
    sample = draw_sample([], rows, 1000, only_timed=False)
    assert {each.answer for each in sample if each.split == HELD_OUT} == {"1"}
    with pytest.raises(TonError, match="too few other rows with a gold"):
        draw_sample([], [each for each in rows if not each.answer], 8, only_timed=False)


@pytest.mark.parametrize(
    ("progress", "seconds"),
    [
        pytest.param([(100, 0), (130, 1), (132, 2), (134, 3)], 6, id="a slow first step"),
        pytest.param([(100, 0), (110, 32), (120, 40)], 20, id="a last batch that is not full"),
        pytest.param([(100, 8), (103, 32)], 4, id="no report at the start"),
        pytest.param([(100, 8)], 0, id="all from the cache"),
    ],
)
def test_the_time_that_grows_with_the_work(progress, seconds):
    assert working_seconds(progress) == seconds


def test_a_projection_scales_only_the_steps_and_counts_each_real_output_once(project, tiny):
    arms = {"short": {"sft": {"steps": 30}}, "same": {"sft": {"steps": 30}}, "long": {"sft": {"steps": 300}}}
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), arms=arms, report_to=["wandb"]))
    run(project, stages=["dataset"])
    stale = not_fresh(project)
    planned = [node for node in nodes(project) if node.arm in (None, *arms)]
    planned = [node for node in planned if node.stage.name in ("dataset", "thoughts", "corpus", "sft")]
    whole = read_examples(project, Outputs(project).find(planned[0]))
    sample = draw_sample(planned, whole, 8, only_timed=True)
    scratch = scratch_project(project, project.state / "trial", planned[0], sample)
    trial, progress = Trial(scratch, shortened(planned, {}), whole, sample), defaultdict(list)
    assert read_examples(project, trial.output(planned[0])) == sample
    for node in trial.nodes.values():
        if materialize(scratch, node, lambda event: None)[1] and node.stage.name == "sft":
            progress[node.asset].append([(0, 0), (2, 1), (4, 2), (6, 3)])

    assert list(progress) == ["exp/short/sft"]
    projected = trial.projected_seconds(progress)
    added = {node.asset: seconds - trial.output(node).manifest["seconds"] for node, seconds in projected.items()}
    assert added == pytest.approx({"exp/thoughts": 0, "exp/short/sft": 2 * 27, "exp/long/sft": 2 * 297})
    assert not_fresh(project) == stale
    assert not any(node.placement.report_to for node in trial.nodes.values())


def test_a_trial_projects_the_stages_of_a_model_that_thinks_from_prompts_with_no_golds(project, tiny):
    write_csv(project.root / "prompts.csv", [("question",), *((f"What is {n} + 1?",) for n in range(20))])
    experiment = yaml.safe_load(recipes()["thinking-model"].read_text()) | {"model": str(tiny("smollm3"))}
    experiment["dataset"]["path"], experiment["evaluate"]["max_tokens"] = "prompts.csv", 8
    write_experiment(project, experiment | {"precision": "float32"})
    planned = with_pinned_baseline(plan(project), "exp").nodes["exp"]
    run(project, stages=["dataset"])
    whole = read_examples(project, Outputs(project).find(planned[0]))
    sample = draw_sample(planned, whole, 2, only_timed=True)
    trial = Trial(
        scratch_project(project, project.state / "trial", planned[0], sample), shortened(planned, {}), whole, sample
    )
    for node in trial.nodes.values():
        materialize(trial.scratch, node, lambda event: None)
    assert {"stops", "choice", "predictions"} <= {node.stage.name for node in trial.projected_seconds({})}


@pytest.mark.slow
@pytest.mark.parametrize("command", [pytest.param("trial", marks=pytest.mark.ci), "probe"])
def test_a_trial_projects_each_stage_and_leaves_only_the_dataset(project, tiny, command):
    experiment = tiny_experiment(project, tiny("smolvlm"), report={"baseline": False})
    splits = ["train"] * 6 + ["validation"] * 3 + ["test"] * 3
    rows = [(f"{i}.png", "How many?", i % 3, f"I see {i % 3}.", split) for i, split in enumerate(splits)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "thought", "split"), *rows])
    if command == "trial":
        experiment["grpo"] |= {"steps": 10**6, "token_price": 0.01, "generations": 4, "max_tokens": 32}
        experiment |= {"sft": None, "evaluate": {"max_tokens": 8, "checkpoints": ["grpo"], "splits": ["test"]}}
        arguments, stages = ["run", "exp", "--trial"], ["grpo", "gains", "choice", "predictions"]
    else:
        experiment |= {"grpo": None, "choice": {}, "evaluate": {"max_tokens": 16, "modes": ["auto"]}}
        arguments, stages = ["probe", "exp"], ["thoughts", "sft", "skip_sft", "gains", "choice", "predictions"]
    write_experiment(project, experiment)

    output = ton(project, *arguments).stdout
    lines = [line.split() for line in output.splitlines() if line.startswith("exp/")]
    table = {asset.rpartition("/")[2]: [float(figure) for figure in figures] for asset, *figures in lines}
    assert list(table) == stages
    assert all(estimated > 0 and measured > 0.1 for estimated, measured, _ in table.values())
    assert "The 3 test images of exp resolve a difference in accuracy of about 36 points" in output
    if command == "trial":
        assert table["grpo"][2] > 20 * table["predictions"][2] > 0
    else:
        assert "checkpoint `choice` of ton, on 3 unseen examples" in output
        assert "too many completions are malformed" in output
        assert "which is the most that can be saved" in output
    assert {path.name for path in project.store.iterdir() if path.is_dir()} == {"dataset", "images"}
    assert len(list(project.images.rglob("*.png"))) == 12
    assert not list(project.state.glob("runs/*"))
    with dg.DagsterInstance.from_config(str(dagster_home(project))) as instance:
        assert {key.to_user_string() for key in instance.all_asset_keys()} == {"exp/dataset", "warehouse"}
