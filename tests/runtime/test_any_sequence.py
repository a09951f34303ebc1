"""Whatever a user does, in whatever order, no model in use and no stored result is lost."""

import contextlib
import os
import random
import shutil

import pyarrow.parquet as pq
import pytest

from tests.helpers import PreemptedError, not_fresh, run, sql, write_experiment
from ton_pipeline.cli.gc import collect
from ton_pipeline.errors import TonError
from ton_pipeline.results.publishing import publish

EDITS = [
    {},
    {"corpus": {"dropout": 0.2}},
    {"seeds": [1]},
    {"thoughts": {"attempts": 2}},
    {"grpo": None, "evaluate": {"checkpoints": ["sft"], "max_tokens": 4, "timed": 0}},
]
ACTIONS = ["edit"] * 3 + ["run"] * 3 + ["gc"] * 3 + ["revert", "kill", "move data", "move model", "break", "delete"]


class User:
    """Keeps its own account of which edits must still be stored."""

    def __init__(self, project, settings, rng, monkeypatch):
        self.project, self.settings, self.rng, self.monkeypatch = project, settings, rng, monkeypatch
        self.edit, self.before = {"exp": 0, "other": 2}, {"exp": 1, "other": 0}
        self.stored, self.unusable = {"exp": {0, 1}, "other": set()}, set()
        self.write("other")

    def write(self, name):
        write_experiment(self.project, self.settings | EDITS[self.edit[name]], name)

    def toggle(self, folder):
        here, away = self.project.root / folder, self.project.root / f"{folder}-away"
        here.rename(away) if here.exists() else away.rename(here)

    def plannable(self, name):
        return name not in self.unusable and not list(self.project.root.glob("*-away"))

    def do(self, action, name):
        if action in ("edit", "revert"):
            new = self.rng.randrange(len(EDITS)) if action == "edit" else self.before[name]
            self.before[name], self.edit[name] = self.edit[name], new
            self.unusable.discard(name)
            self.write(name)
        elif action in ("break", "delete"):
            self.unusable.add(name)
            file = write_experiment(self.project, "model: [", name)
            file.unlink() if action == "delete" else None
        elif action.startswith("move"):
            self.toggle(action.split()[1])
        elif action == "gc":
            collect(self.project, [], confirmed=True)
            for each in filter(self.plannable, self.stored):
                self.stored[each] &= {self.edit[each]}
        else:
            for away in list(self.project.root.glob("*-away")):
                self.toggle(away.name.removesuffix("-away"))
            self.unusable.discard(name)
            self.write(name)
            self.run(name, self.rng.randrange(8) if action == "kill" else None)

    def run(self, name, killed_after):
        class Events(list):
            def append(events, event):
                list.append(events, event)
                if killed_after is not None and len(events) > killed_after:
                    patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process tidies nothing
                    raise PreemptedError

        with self.monkeypatch.context() as patch, contextlib.suppress(PreemptedError, TonError):
            computed = run(self.project, name, events=Events())
            assert not computed or self.edit[name] not in self.stored[name]
            self.stored[name].add(self.edit[name])

    def check(self):
        for name in filter(self.plannable, self.stored):
            assert self.edit[name] not in self.stored[name] or not_fresh(self.project, name) == set()
        files = self.project.store.glob("scores/*/scores.parquet")
        stored = {file.parent.name: pq.read_metadata(file).num_rows for file in files if not file.parent.suffix}
        listed = (
            "select output_key, count(distinct (example_id, mode, checkpoint)) from history.predictions group by all"
        )
        assert dict(sql(self.project, listed)) == stored


@pytest.mark.parametrize("seed", range(int(os.environ.get("TON_TEST_SEQUENCES", 2))))
def test_nothing_is_lost(project, finished, monkeypatch, seed):
    rng = random.Random(seed)
    user = User(project, finished | {"execution": {"checkpoint_seconds": 0}}, rng, monkeypatch)
    for _ in range(24):
        action, name = rng.choice(ACTIONS), rng.choice(["exp", "other"])
        print(action, name)
        user.do(action, name)
        user.check()
    for name in user.stored:
        user.do("run", name)
        assert not_fresh(project, name) == set()
    publish(project)
    user.check()
