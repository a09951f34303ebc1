import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import (
    ROOT,
    PreemptedError,
    artifact,
    noisy_rewards,
    run,
    sql,
    stop_after,
    tiny_experiment,
    ton,
    write_experiment,
)
from tests.runtime.workers.ranks_step import steps
from tests.training.test_equals_stock_trl import assert_same
from ton_pipeline import machine
from ton_pipeline.project import Project
from ton_pipeline.runtime.workers.supervisor import launcher

pytestmark = pytest.mark.skipif(len(machine.gpus()) == 1, reason="two ranks need two GPUs, or none")


@pytest.mark.slow
@pytest.mark.ci
def test_two_ranks_give_one_processs_gradients_also_when_one_has_no_reward_spread(project, tiny):
    command, variables = launcher(2)
    command += ["-m", "tests.runtime.workers.ranks_step", project.root, tiny("qwen2_5_vl")]
    subprocess.run(command, env=os.environ | variables | {"PYTHONPATH": str(ROOT)}, check=True, timeout=300)
    alone, found = steps(project, tiny("qwen2_5_vl")), torch.load(project.root / "found.pt")
    assert (len(found["ddp"]), len(found["fsdp"])) == (9, 6)
    for results in found.values():
        for name, result in results.items():
            assert_same(result, alone[name])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.ci)])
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
    assert "Going on from the checkpoint after step 1." in ton(project, "run", "exp", "--until", "grpo").stderr
    assert artifact(project, "grpo").key == key
    run(project)
    assert sql(project, "from rollouts") == sql(alone, "from rollouts")
    mine, theirs = (load_file(artifact(each, "grpo").folder / "model/model.safetensors") for each in (project, alone))
    start = load_file(tiny("qwen2_5_vl") / "model.safetensors")
    assert mine.keys() == theirs.keys() == start.keys()
    assert sum((mine[n] - theirs[n]).abs().sum() for n in mine) < 0.01 * sum(
        (mine[n] - start[n]).abs().sum() for n in mine
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_skip_is_taught_on_two_ranks_as_on_one(tmp_path, tiny, strategy):
    steps = []
    for devices in (1, 2):
        project = Project(tmp_path / str(devices))
        experiment = tiny_experiment(project, tiny("qwen2_5_vl"), choice={}, grpo=None, tuning={"method": "full"})
        experiment["sft"]["examples_per_pass"] = 1
        write_experiment(project, experiment := experiment | {"skip_sft": {"steps": 3, "learning_rate": 1e-3}})
        run(project, stages=["dataset", "thoughts", "corpus", "sft", *["skip_sft"] * (devices == 1)])
        if devices == 2:
            write_experiment(project, experiment | {"execution": {"devices": 2, "strategy": strategy}})
            ton(project, "run", "exp", "--until", "skip_sft")
        steps.append(sql(project, "select loss, kl from training_steps where stage = 'skip_sft' order by step"))
    assert len(steps[0]) == 3
    for (loss, kl), (loss_on_two, kl_on_two) in zip(*steps, strict=True):
        assert (loss_on_two, kl_on_two) == (pytest.approx(loss, rel=1e-3), pytest.approx(kl, rel=0.1, abs=1e-7))
