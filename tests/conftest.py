import os

import pytest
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
def tiny(tmp_path_factory):
    """A function from a family's name to the folder of its tiny model."""
    from tests.tiny_models import builder

    return builder(tmp_path_factory.mktemp("models"))
