import shutil

import pytest

from tests.helpers import (
    PreemptedError,
    artifact,
    noisy_rewards,
    plan,
    run,
    stop_after,
    tiny_experiment,
    write_csv,
    write_experiment,
)
from tests.serving.exports import ONE
from ton_pipeline.runtime.garbage import Garbage


def steps_taken(project, experiment, **grpo):
    write_experiment(project, experiment | {"grpo": experiment["grpo"] | grpo})
    run(project, stages=["dataset", "thoughts", "corpus", "sft", "grpo"], events=(events := []))
    return [event.done for event in events if "reward" in event.detail]


def test_more_steps_cost_only_themselves_and_give_the_bytes_of_an_unbroken_run(project, finished):
    finished["grpo"] |= {"rewards": noisy_rewards(project), "learning_rate": 0.001}
    finished |= {"validation": {"every": 2, "keep": "best"}}
    finished["dataset"]["fractions"] = {"validation": 0.2}
    assert steps_taken(project, finished, steps=3) == [1, 2, 3]
    assert steps_taken(project, finished, steps=5) == [4, 5]
    continued = artifact(project, "grpo")
    garbage = Garbage(plan(project))
    garbage.remove(garbage.unused["checkpoints"])
    assert list(project.cache.glob("finished/*")) == [project.end_state(continued.key)]
    shutil.rmtree(continued.folder)
    assert steps_taken(project, finished, steps=5) == [1, 2, 3, 4, 5]
    assert artifact(project, "grpo").content == continued.content


@pytest.mark.parametrize("other", [{"beta": 0}, {"trl": {"lr_scheduler_type": "linear"}}], ids=str)
def test_a_run_whose_first_steps_would_differ_starts_again(project, finished, other):
    if "trl" in other:
        steps_taken(project, finished, **other)
    assert steps_taken(project, finished, steps=3, **other) == [1, 2, 3]


def test_an_export_goes_on_with_new_data(project, exported):
    experiment = tiny_experiment(project, exported("one")[1], sft=None)
    rows = [(f"{i}.png", ONE[0][0], i % 3, "train" if i < 11 else "test") for i in range(6, 12)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split"), *rows])
    experiment["grpo"] |= {"steps": 1, "max_tokens": 56, "temperature": 0.1}
    write_experiment(project, experiment)
    assert run(project, stages=["dataset", "grpo"]) == ["exp/dataset", "exp/ton/grpo"]
    assert artifact(project, "grpo").metrics["format_rate"] > 0.5  # the untrained model has none


def test_a_run_that_stops_within_a_batch_resumes_at_its_start(project, finished):
    finished["grpo"] |= {"rewards": noisy_rewards(project), "learning_rate": 0.001, "steps": 4}
    finished["grpo"]["trl"], finished["execution"] = {"num_iterations": 2}, {"checkpoint_seconds": 0}
    write_experiment(project, finished)
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(3))
    assert steps_taken(project, finished) == [3, 4]
    resumed = artifact(project, "grpo")
    shutil.rmtree(resumed.folder)
    assert steps_taken(project, finished) == [1, 2, 3, 4]
    assert artifact(project, "grpo").content == resumed.content
