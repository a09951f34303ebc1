import errno
import os
import signal
import subprocess

import psutil
import pytest
import torch

from tests.helpers import (
    TON,
    PreemptedError,
    artifact,
    nodes,
    noisy_rewards,
    not_fresh,
    run,
    sql,
    stop_after,
    tiny_experiment,
    ton,
    write_experiment,
)
from tests.runtime.workers.killing import assert_gone, interrupt, outcome, write_long_experiment
from ton_pipeline import machine
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.project import Project
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.workers import devices, supervisor

# It starts a child that leaves the process group and ignores Ctrl-C, as an engine's might.
STUBBORN = """
import pathlib, subprocess, time

def ask(example):
    child = subprocess.Popen(["sh", "-c", "trap '' INT TERM; sleep 600"], start_new_session=True)
    pathlib.Path(__file__).with_name("child").write_text(str(child.pid))
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.ci
def test_sigkill_in_every_stage_ends_as_an_unbroken_run_does(tmp_path, tiny):
    unbroken, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    for each in (unbroken, project):
        write_long_experiment(each, tiny("talking"))
    run(unbroken)

    def running(stage, sign=None):
        return lambda: any(project.store.glob(f"{stage}/*.draft")) and (not sign or any(project.cache.glob(sign)))

    signs = {"thoughts": "thoughts/*/*.json", "sft": "checkpoints/*.pt", "grpo": "checkpoints/*.pt"}
    signs["predictions"], messages = "predictions/*/*.json", ""
    for stage in ("dataset", "thoughts", "corpus", "sft", "grpo", "predictions", "scores"):
        messages += interrupt(project, running(stage, signs.get(stage)))
        assert stage in not_fresh(project) or stage == "corpus"  # which may end before the signal arrives
    ton(project, "run", "exp")
    assert messages.count("Going on from the checkpoint after step") == 2
    assert outcome(project) == outcome(unbroken)
    assert sql(project, "select count(*), max(kl) > 0 from training_steps") == [(20, True)]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen2_5_vl", "lora"),
        pytest.param("qwen2_5_vl", "full", marks=pytest.mark.slow),
        pytest.param("llava", "lora", marks=pytest.mark.slow),
    ],
)
def test_resumed_training_sees_the_same_examples_and_ends_with_the_same_weights(tmp_path, tiny, family, method):
    unbroken, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    for each in (unbroken, project):
        experiment = tiny_experiment(each, tiny(family), tuning={"method": method}, execution={"checkpoint_seconds": 0})
        experiment["sft"] |= {"steps": 4}
        experiment["grpo"] |= {"steps": 8, "learning_rate": 1e-3, "rewards": noisy_rewards(each)}  # into a second epoch
        write_experiment(each, experiment)
    run(unbroken)
    for step in (2, 6):
        with pytest.raises(PreemptedError):
            run(project, events=stop_after(step))
        (whole,) = project.cache.glob("checkpoints/*.pt")
        whole.with_name(".cut.draft").write_bytes(whole.read_bytes()[:100])
        run(project, stages=["sft"])
    run(project, events=(events := []))
    assert "Going on from the checkpoint after step 6." in [event.text for event in events]
    assert outcome(project) == outcome(unbroken)
    assert not list(project.cache.glob("checkpoints/*.pt"))


def test_a_checkpoint_of_other_settings_is_never_resumed(project, tiny):
    experiment = tiny_experiment(project, tiny("smolvlm"), execution={"checkpoint_seconds": 0})
    write_experiment(project, experiment)
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(1))
    write_experiment(project, experiment | {"corpus": {"dropout": 1}})
    run(project, stages=("corpus", "sft"), events=(events := []))
    assert [event.done for event in events if event.text == "steps" or "checkpoint" in event.text] == [0, 1, 2]


def test_a_full_disk_publishes_nothing_and_keeps_the_last_checkpoint(project, tiny, monkeypatch):
    write_experiment(
        project, tiny_experiment(project, tiny("smolvlm"), sft={"steps": 4}, execution={"checkpoint_seconds": 0})
    )
    save = torch.save

    def fill(saved, file):
        if saved["step"] == 2:
            file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(saved, file)

    with monkeypatch.context() as patch, pytest.raises(TonError, match=r"is full\. Free some"):
        patch.setattr(torch, "save", fill)
        run(project)
    assert artifact(project, "sft") is None
    assert not list(project.state.rglob("*.draft"))
    run(project, stages=["sft"], events=(events := []))
    assert "Going on from the checkpoint after step 1." in [event.text for event in events]


@pytest.mark.parametrize("sent", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_an_ended_run_leaves_no_process_behind(project, tiny, sent):
    (project.root / "own.py").write_text(STUBBORN)
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), prompt={"template": "own.py:ask"}))
    child = project.root / "child"
    assert "Traceback" not in interrupt(project, lambda: child.exists() and child.read_text(), sent)
    assert_gone([psutil.Process(pid)] if psutil.pid_exists(pid := int(child.read_text())) else [])
    assert "thoughts" in not_fresh(project)


@pytest.mark.slow
def test_two_runs_compute_an_output_once(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("smolvlm")))
    run(project, stages=["dataset"])
    command = [TON, "run", "exp", "--until", "thoughts"]
    runs = [subprocess.Popen(command, cwd=project.root, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    messages = [each.communicate()[1] for each in runs]
    assert [each.returncode for each in runs] == [0, 0], messages
    assert sum("exp/thoughts  from the store" in text for text in messages) == 1


def test_stages_take_turns_on_each_gpu(project, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [f"{project.root.name}-{number}" for number in range(3)])

    def give_up():
        raise TimeoutError

    with devices.turn(project, 1, give_up) as first, devices.turn(project, 1, give_up) as second:
        assert first != second
        with pytest.raises(TimeoutError), devices.turn(project, 2, give_up):
            pass
        with devices.turn(project, 1, give_up) as third:
            assert len({*first, *second, *third}) == 3


def test_jobs_that_number_different_gpus_alike_do_not_wait_for_each_other(project, monkeypatch):
    def give_up():
        raise TimeoutError

    def job(card):
        monkeypatch.setattr(machine, "_ask_the_driver", {"compute_cap": ("9.0",), "uuid": (card,)}.get)
        return devices.turn(project, 1, give_up)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with job(f"{project.root.name}-a") as first, job(f"{project.root.name}-b") as second:
        assert first == second == ["0"]
        with pytest.raises(TimeoutError), job(f"{project.root.name}-a"):
            pass


def test_a_stages_own_ray_sees_only_the_gpus_that_it_holds(project, tiny, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [f"{project.root.name}-{number}" for number in range(4)])
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), execution={"backend": "ray", "devices": 2}))
    node = nodes(project)[1]
    job = Job(project, node.stage, node.params, {}, project.root, placement=node.placement)
    with supervisor._turn(job) as first, supervisor._turn(job) as second:
        seen = [each["CUDA_VISIBLE_DEVICES"].split(",") for each in (first, second)]
    assert seen == [machine.gpus()[:2], machine.gpus()[2:]]


def test_running_out_of_memory_gets_advice(project):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**50)
    for error in (caught.value, torch.OutOfMemoryError("CUDA out of memory."), MemoryError()):
        assert "lower `image.max_pixels`" in advice_for(error, project.root)
    assert advice_for(KeyError("x"), project.root) is None
