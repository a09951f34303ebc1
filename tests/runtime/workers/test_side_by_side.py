import pytest

from tests.helpers import nodes, write_experiment
from ton_pipeline import machine
from ton_pipeline.runtime.workers import devices, ray_cluster


@pytest.mark.parametrize(
    ("execution", "at_once"),
    [
        ({}, 1),
        ({"backend": "ray"}, 1),
        ({"backend": "ray", "address": "auto"}, 8),
        ({"backend": "ray", "address": "auto", "devices": 4}, 2),
    ],
)
def test_a_head_without_a_gpu_keeps_the_clusters_busy(project, monkeypatch, execution, at_once):
    monkeypatch.setattr(machine, "gpus", list)
    monkeypatch.setattr(machine, "has", lambda package: package == "ray")
    monkeypatch.setattr(ray_cluster, "gpus_at", {"auto": 8}.get)
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes"}, "execution": execution})
    assert devices.side_by_side(node.placement.execution for node in nodes(project)) == at_once
