import copy
import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from ton_pipeline import machine
from ton_pipeline.project import Project

os.environ.update(machine.NO_TELEMETRY)
os.environ["HF_ASSETS_CACHE"] = os.path.join(tempfile.gettempdir(), f"ton-tests-{os.getuid()}")  # not the user's own
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many tests start a process
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.serving.exports")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests come first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("ci"))


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """Trainers collect garbage at every start, and would walk all that the libraries hold each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all workers see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def tiny(shared):
    """A function from a family's name to the folder of its tiny model."""
    from tests.tiny_models import builder

    return builder(shared)


@pytest.fixture(scope="session")
def exported(shared, tiny):
    """A function from `one` or `mixed`, for the kinds of answer, to a trained project and its export."""
    from tests.helpers import made_once
    from tests.serving.exports import train

    def of(kinds):
        family = "smolvlm" if kinds == "one" else "qwen2_5_vl"
        root = made_once(shared / f"exported-{kinds}", lambda root: train(root, tiny(family), mixed=kinds == "mixed"))
        return Project(root / "project"), root / "elsewhere"

    return of


@pytest.fixture(scope="session")
def _finished(tmp_path_factory, tiny):
    from tests.helpers import run, tiny_experiment, write_experiment

    project = Project(tmp_path_factory.mktemp("finished"))
    shutil.copytree(tiny("smolvlm"), project.root / "model")
    experiment = tiny_experiment(project, "model", evaluate={"max_tokens": 8, "timed": 0, "checkpoints": ["grpo"]})
    for dropout in (0.2, 0.5):
        write_experiment(project, experiment := experiment | {"corpus": {"dropout": dropout}})
        run(project)
    return project, experiment


@pytest.fixture
def finished(_finished, project):
    """The settings of a project, copied to `project`, that ran with a dropout of 0.2 and then with 0.5."""
    shutil.copytree(_finished[0].root, project.root, dirs_exist_ok=True)
    return copy.deepcopy(_finished[1])
