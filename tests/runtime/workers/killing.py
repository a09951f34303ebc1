"""Kills `ton run` and compares what comes of it with an unbroken run.

`python -m tests.runtime.workers.killing 30` does that many kills at random moments.
"""

import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.helpers import TON, noisy_rewards, save_pictures, sql, tiny_experiment, ton, write_csv, write_experiment
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json

TABLES = ("examples", "rejects", "thoughts", "rollouts", "predictions")


def write_long_experiment(project, model, **overrides):
    """Each stage lasts long enough to be caught. The reward gives every group a spread, so the weights move."""
    experiment = tiny_experiment(project, model, tuning={"method": "full"}, execution={"checkpoint_seconds": 0})
    save_pictures(project.root / "data", 150)
    rows = [(f"{i}.png", "How many?", i % 3, "train" if i < 130 else "test") for i in range(150)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split"), *rows])
    experiment |= {"thoughts": {"max_tokens": 30, "attempts": 2, "max_rejected": 0.9}}
    experiment["sft"] |= {"steps": 12, "learning_rate": 1e-3}
    experiment["grpo"] |= {"steps": 8, "learning_rate": 1e-3, "temperature": 2, "rewards": noisy_rewards(project)}
    experiment["evaluate"] = {"max_tokens": 24, "batch_size": 2, "checkpoints": ["grpo"], "timed": 1}
    write_experiment(project, experiment | overrides)


def outcome(project):
    """Every table but its timings, and the hash of every output's bytes."""
    tables = {name: sql(project, f"select * from {name} order by all") for name in TABLES}
    tables["steps"] = sql(project, "select * exclude (seconds) from training_steps order by all")
    folders = sql(project, "select stage, folder from artifacts")
    return tables | {stage: read_json(project.root / folder / "manifest.json")["content"] for stage, folder in folders}


def interrupt(project, ready, signal=9, *arguments):
    """Signals `ton run` alone once `ready()` holds. Returns its messages, or None if it ended before that."""
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([TON, "run", "exp", *arguments], cwd=project.root, stdout=log, stderr=log)
        while process.poll() is None and not ready():
            time.sleep(0.002)
        if process.poll() is not None:
            log.seek(0)
            assert process.returncode == 0, log.read()
            return None
        family = process.children(recursive=True)
        process.send_signal(signal)
        process.wait(60)
        assert_gone(family)
        log.seek(0)
        return log.read()


def assert_gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(alive, processes)):
        assert time.monotonic() < deadline, [process.cmdline() for process in filter(alive, processes)]
        time.sleep(0.05)


def kill_at_random(root, model, kills, seed=0):
    """Half the kills come at any time, and half just after the run has written something."""
    rng, unbroken = random.Random(seed), Project(root / "unbroken")
    write_long_experiment(unbroken, model)
    ton(unbroken, "run", "exp")
    done = rounds = 0
    while done < kills:
        rounds += 1
        project = Project(root / str(rounds))
        write_long_experiment(project, model)
        while done < kills and interrupt(project, _moment(project, rng)) is not None:
            done += 1
            drafts = [folder.parent.name for folder in project.store.glob("*/*.draft")]
            print(f"kill {done}: {', '.join(drafts) or 'between stages'}", flush=True)
        ton(project, "run", "exp")
        assert outcome(project) == outcome(unbroken)
    print(f"{kills} kills in {rounds} projects, each of which ended as the unbroken run did.")


def _moment(project, rng):
    def written():
        patterns = ("thoughts/*/*.json", "checkpoints/*.pt", "predictions/*/*.json")
        return {file for pattern in patterns for file in project.cache.glob(pattern)}

    before, delay = written(), rng.uniform(0, 0.6)
    deadline = [time.monotonic() + rng.uniform(0.5, 12) if rng.random() < 0.5 else None]

    def ready():
        if deadline[0] is None and written() - before:
            deadline[0] = time.monotonic() + delay
        return deadline[0] is not None and time.monotonic() > deadline[0]

    return ready


if __name__ == "__main__":
    from tests.tiny_models import builder

    with tempfile.TemporaryDirectory() as scratch:
        kill_at_random(Path(scratch), builder(Path(scratch))("talking"), int(sys.argv[1]))
