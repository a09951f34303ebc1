"""The projects that earlier versions wrote. Each has one experiment, `exp`.

- `project-54aacca`: run with a dropout of 0.2 and then of 0.5, with micro-batches of its own.
- `format-1`: a priced arm, and an export of format 1.
- `project-38717cb`: the arms of `make_fixture.py`, a report, and an export of format 2 of the arm `ton`.
"""

import shutil
from pathlib import Path

import yaml

from tests.helpers import nodes, write_experiment
from ton_pipeline.runtime.materialize import materialize


def unpack(name, project):
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.tar.xz"), project.root)
    return project


def read_again(project):
    """Makes the dataset, which an upgrade may have made stale. Only then does it show which models still hold."""
    materialize(project, nodes(project)[0], lambda event: None)
    return project


def read_experiment(project):
    return yaml.safe_load(project.experiments()["exp"].read_text())


def edit_experiment(project, **keys):
    write_experiment(project, read_experiment(project) | keys)


def files_under(folder):
    """The bytes of each file but the locks, by its relative path."""
    files = (file for file in folder.rglob("*") if file.is_file() and not file.name.endswith("lock"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
