import copy
import os
import shutil

import pytest
from filelock import FileLock
from hypothesis import settings

from ton_pipeline import machine
from ton_pipeline.project import Project

os.environ.update(machine.NO_TELEMETRY)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many tests start a process
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Makes a folder once for all workers, from its name and a function that fills it."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def made(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return made


@pytest.fixture(scope="session")
def tiny(once):
    """A function from a family's name to the folder of its tiny model."""
    from tests.tiny_models import builder

    return builder(once)


@pytest.fixture(scope="session")
def exported(once, tiny):
    """A function from `one` or `mixed`, for the kinds of answer, to a trained project and its export."""
    from tests.results.export.exports import train

    def of(kinds):
        family = "smolvlm" if kinds == "one" else "qwen2_5_vl"
        root = once(f"exported-{kinds}", lambda root: train(root, tiny(family), mixed=kinds == "mixed"))
        return Project(root / "project"), root / "elsewhere"

    return of


@pytest.fixture(scope="session")
def _finished(tmp_path_factory, tiny):
    from tests.helpers import run, tiny_experiment, write_experiment

    project = Project(tmp_path_factory.mktemp("finished"))
    shutil.copytree(tiny("smolvlm"), project.root / "model")
    experiment = tiny_experiment(project, "model", evaluate={"max_tokens": 8, "timed": 0, "checkpoints": ["grpo"]})
    experiment["precision"] = "auto"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "best_precision", lambda: "float32")
        for dropout in (0.2, 0.5):
            write_experiment(project, experiment := experiment | {"corpus": {"dropout": dropout}})
            run(project)
    return project, experiment


@pytest.fixture
def finished(_finished, project):
    """The settings of a project, copied to `project`, that ran with a dropout of 0.2 and then with 0.5."""
    shutil.copytree(_finished[0].root, project.root, dirs_exist_ok=True)
    return copy.deepcopy(_finished[1])
