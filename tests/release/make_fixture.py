"""Keeps a project as a release wrote it. In that release's checkout: `python -m tests.release.make_fixture COMMIT`.

A fixture stands for what users have stored, so an existing one is never made again.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.helpers import run, tiny_experiment, write_experiment
from tests.tiny_models import builder
from ton_pipeline.cli.export import export_arm, show_report
from ton_pipeline.project import Project

ARMS = {
    "ton": {},
    "always-think": {"corpus": {"dropout": 0}},
    "routed": {"grpo": {"think_price": 0.1}, "choice": {}},
}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch, "project"))
        shutil.copytree(builder(Path(scratch))("smolvlm"), project.root / "model")
        experiment = tiny_experiment(project, "model", tuning={"rank": 8}, arms=ARMS, report={"arm": "ton"})
        experiment["dataset"] = {"path": "data/t.csv", "fractions": {"validation": 0.3}}
        experiment["sft"] |= {"steps": 80, "learning_rate": 0.01, "examples_per_pass": 4}
        experiment["grpo"] |= {"generations": 4, "max_tokens": 48}
        experiment["evaluate"] |= {"max_tokens": 48, "timed": 1}
        write_experiment(project, experiment)
        run(project)
        show_report(project, "exp")
        export_arm(project, "exp", project.root / "export", "ton", None)
        shutil.rmtree(project.cache)
        with tarfile.open(Path(__file__).with_name(f"project-{commit}.tar.xz"), "x:xz") as archive:
            archive.add(project.root, ".", filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
