import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.execution.ranks_step import steps
from tests.execution.test_survival import PreemptedError, stop_after
from tests.helpers import ROOT, artifact, nodes, noisy_rewards, run, sql, tiny_experiment, write_experiment
from tests.training.test_equals_stock_trl import assert_same
from ton_pipeline import machine
from ton_pipeline.execution.supervisor import _rank_variables
from ton_pipeline.pipeline.materialize import materialize
from ton_pipeline.project import Project

pytestmark = pytest.mark.skipif(len(machine.gpus()) == 1, reason="two ranks need two GPUs, or none")


def test_two_ranks_give_one_processs_gradients_also_when_one_has_no_reward_spread(project, tiny):
    command = [sys.executable, "-m", "tests.execution.ranks_step", project.root, tiny("qwen2_5_vl")]
    processes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | own) for own in _rank_variables(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    alone, found = steps(project, tiny("qwen2_5_vl")), torch.load(project.root / "found.pt")
    assert (len(found["ddp"]), len(found["fsdp"])) == (9, 6)
    for results in found.values():
        for name, result in results.items():
            assert_same(result, alone[name])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_grpo_resumes_on_two_ranks_and_keeps_every_ranks_rollouts(tmp_path, tiny, strategy):
    alone, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    for each in (alone, project):
        experiment = tiny_experiment(each, tiny("qwen2_5_vl"), sft=None, tuning={"method": "full"})
        experiment["grpo"] |= {"steps": 4, "prompts_per_step": 4, "learning_rate": 1e-4, "rewards": noisy_rewards(each)}
        write_experiment(each, experiment | {"execution": {"checkpoint_seconds": 0}})
    run(alone)
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(1))
    key = next(project.cache.glob("checkpoints/*.pt")).stem

    write_experiment(project, experiment | {"execution": {"checkpoint_seconds": 0, "devices": 2, "strategy": strategy}})
    assert materialize(project, nodes(project)[1], (events := []).append)[0].key == key
    assert [event.done for event in events if event.text == "steps"] == [1, 2, 3, 4]
    run(project)
    assert sql(project, "from rollouts") == sql(alone, "from rollouts")
    mine, theirs = (load_file(artifact(each, "grpo").folder / "model/model.safetensors") for each in (project, alone))
    start = load_file(tiny("qwen2_5_vl") / "model.safetensors")
    assert mine.keys() == theirs.keys() == start.keys()
    assert sum((mine[n] - theirs[n]).abs().sum() for n in mine) < 0.01 * sum(
        (mine[n] - start[n]).abs().sum() for n in mine
    )
