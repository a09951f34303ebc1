from types import SimpleNamespace

import pytest

from tests.helpers import nodes, not_fresh, run, tiny_experiment, write_experiment
from ton_pipeline.data.examples import read_examples
from ton_pipeline.models.feature_cache import FeatureCache
from ton_pipeline.probe.run import probe
from ton_pipeline.probe.timing import Timing
from ton_pipeline.runtime.job import ignore
from ton_pipeline.runtime.outputs import Outputs


def test_it_asks_only_training_rows_and_times_each_missing_output_once(project, tiny, tmp_path_factory):
    arms = {"a": {"grpo": {"think_price": 0.1, "generations": 4}, "choice": {}}, "b": {}}
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), arms=arms))
    run(project, stages=["dataset", "thoughts"])
    missing = not_fresh(project)
    probed = probe(project, nodes(project), 64, tmp_path_factory.mktemp("probe"), ignore)
    assert [each.example.split for each in probed.sample] == ["train"] * 9
    assert probed.outside_thoughts
    assert all(each.think.taught_tokens > each.skip.taught_tokens for each in probed.sample)
    expected = ["a/sft", "a/grpo", "a/gains", "a/choice", "a/predictions", "b/grpo", "b/predictions"]
    assert list(probed.seconds) == [f"exp/{asset}" for asset in expected]
    assert not_fresh(project) == missing


def test_the_time_follows_the_steps_and_counts_an_image_once(project):
    experiment = tiny_experiment(project, "some/model", sft={"steps": 50, "batch_size": 4})
    experiment["grpo"] |= {"steps": 10, "beta": 0}
    experiment["evaluate"] |= {"checkpoints": ["grpo"], "batch_size": 3}
    write_experiment(project, experiment)
    run(project, stages=["dataset"])
    rehearsal = SimpleNamespace(
        loading=0,
        image=1000,
        cache=FeatureCache(project.cache, "tower"),
        batch=lambda size, *_: size,
        sft_step=lambda *_: 2,
        grpo_step=lambda *_: (3, 4),
    )
    planned = nodes(project)
    timing = Timing(rehearsal, read_examples(project, Outputs(project).find(planned[0])), 0.5, 7, 32)
    seconds = {node.stage.name: timing.seconds(node) for node in planned if node.uses_model}
    assert seconds == pytest.approx({"thoughts": 0.5, "sft": 9109.5, "grpo": 70.5, "predictions": 3003.5})


def test_it_probes_a_model_that_already_thinks(project, tiny, tmp_path_factory):
    write_experiment(project, tiny_experiment(project, tiny("qwen3_vl_thinking")))
    run(project, stages=["dataset", "thoughts"])
    probed = probe(project, nodes(project), 4, tmp_path_factory.mktemp("probe"), ignore)
    assert [each.think.taught_tokens > each.skip.taught_tokens for each in probed.sample] == [True] * 4
    assert list(probed.seconds) == [f"exp/ton/{stage}" for stage in ("sft", "grpo", "predictions")]
