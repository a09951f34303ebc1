"""Keeps a project of the current store format: `uv run python -m tests.release.make_fixture`.

Run it once for each new format. An existing fixture stands for what users have stored, and is never made again.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.helpers import run, tiny_experiment, write_experiment
from tests.tiny_models import builder
from ton_pipeline.cli.export import export_arm
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.artifacts import FORMAT


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch, "project"))
        shutil.copytree(builder(Path(scratch))("smolvlm"), project.root / "model")
        experiment = tiny_experiment(project, "model", thoughts={"engine": "transformers"}, tuning={"rank": 8})
        experiment["dataset"]["fractions"] = {"validation": 0.3}
        experiment["corpus"] |= {"adaptive": True, "samples": 2}
        experiment["sft"] |= {"steps": 80, "learning_rate": 0.01}
        experiment["grpo"] |= {"engine": "transformers", "think_price": 0.1, "generations": 4, "max_tokens": 48}
        experiment["evaluate"] |= {"engine": "transformers", "max_tokens": 48, "timed": 1}
        write_experiment(project, experiment)
        run(project)
        export_arm(project, "exp", project.root / "export", None, None)
        shutil.rmtree(project.cache)
        with tarfile.open(Path(__file__).with_name(f"format-{FORMAT}.tar.xz"), "x:xz") as archive:
            archive.add(project.root, ".", filter=anonymous)


if __name__ == "__main__":
    main()
