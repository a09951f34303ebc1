"""A run in bfloat16 on a CPU ends with the same bits, however it was interrupted or watched."""

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import (
    PreemptedError,
    artifact,
    noisy_rewards,
    run,
    sql,
    stop_after,
    tiny_experiment,
    write_experiment,
)
from ton_pipeline.packed.backends.cpu.backend import MERGING_STEPS
from ton_pipeline.project import Project

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the run would be on the GPU")
BEFORE, TRAINING = ["dataset", "thoughts", "corpus"], ["sft", "grpo"]
TABLES = {
    "rollouts": "select * from rollouts order by all",
    "training_steps": "select * exclude (seconds) from training_steps order by all",
}


def prepare(project, tiny, **overrides):
    """The rollouts may be long enough for merging an adapter, which bfloat16 must not do."""
    experiment = tiny_experiment(project, tiny("smolvlm"), precision="bfloat16", execution={"checkpoint_seconds": 0})
    experiment["dataset"]["fractions"] = {"validation": 0.2}
    experiment["sft"] = {"steps": 4, "batch_size": 4, "learning_rate": 0.01}
    experiment["grpo"] |= {"steps": 3, "generations": 3, "max_tokens": MERGING_STEPS, "learning_rate": 0.003}
    experiment["grpo"]["rewards"] = noisy_rewards(project)
    write_experiment(project, experiment | overrides)
    run(project, stages=BEFORE)


def adapters(project):
    return {stage: load_file(artifact(project, stage).folder / "model/adapter_model.safetensors") for stage in TRAINING}


def assert_same_end(project, unbroken):
    torch.testing.assert_close(adapters(project), adapters(unbroken), rtol=0, atol=0)
    for name, query in TABLES.items():
        assert sql(project, query) == sql(unbroken, query) != [], name


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny):
    project = Project(tmp_path_factory.mktemp("unbroken"))
    prepare(project, tiny)
    run(project, stages=TRAINING)
    after_sft, after_grpo = adapters(project).values()
    assert not any(torch.equal(after_sft[name], after_grpo[name]) for name in after_sft)
    return project


def test_an_interrupted_run_ends_with_the_tables_and_weights_of_an_unbroken_one(project, tiny, unbroken):
    prepare(project, tiny)
    for stage in TRAINING:
        with pytest.raises(PreemptedError):
            run(project, stages=[stage], events=stop_after(1))
        run(project, stages=[stage], events=(events := []))
        assert any("from the checkpoint after step 1" in event.text for event in events)
    assert_same_end(project, unbroken)


def test_validation_changes_no_weight(project, tiny, unbroken):
    prepare(project, tiny, validation={"every": 1})
    run(project, stages=TRAINING)
    validated = sql(project, "select stage, count(*) from validation_steps group by all order by all")
    assert validated == [("grpo", 4), ("sft", 4)]
    assert_same_end(project, unbroken)
