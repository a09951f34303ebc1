"""A real Ray cluster of two nodes on loopback."""

import re
import threading
import time

import pytest
import yaml

from tests.helpers import nodes, run, sql, tiny_experiment, ton, write_experiment
from tests.runtime.workers.killing import outcome, write_long_experiment
from ton_pipeline import machine
from ton_pipeline.project import Project, recipes
from ton_pipeline.runtime.experiment.placement import Execution
from ton_pipeline.runtime.workers import devices

ray = pytest.importorskip("ray", reason="it needs the extra `ray`")
pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every process on loopback
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    node = {"num_cpus": 2, "object_store_memory": 2**28, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.worker = cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def run_and_lose_a_node(project, cluster, name):
    """The second node is killed once a shard of thoughts is written, while others are under way."""
    shards_at_the_loss = []

    def lose():
        while not (written := list(project.cache.glob("thoughts/*/*.json"))):
            time.sleep(0.005)
        shards_at_the_loss.append(len(written))
        cluster.remove_node(cluster.worker, allow_graceful=False)

    threading.Thread(target=lose, daemon=True).start()
    ton(project, "run", name)
    assert shards_at_the_loss[0] < len(list(project.cache.glob("thoughts/*/*.json")))


def test_a_run_on_ray_survives_a_lost_node_and_has_a_local_runs_keys_and_tables(tmp_path, tiny, cluster):
    local, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    write_long_experiment(local, tiny("talking"))
    write_long_experiment(
        project, tiny("talking"), execution={"backend": "ray", "address": cluster.address, "devices": 2}
    )
    assert [node.code_version for node in nodes(project)] == [node.code_version for node in nodes(local)]
    run_and_lose_a_node(project, cluster, "exp")
    run(local)
    ours, theirs = outcome(local), outcome(project)
    assert [theirs[name] for name in ("thoughts", "corpus", "rollouts")] == [
        ours[n] for n in ("thoughts", "corpus", "rollouts")
    ]
    assert len(theirs["predictions"]) == len(ours["predictions"])


def test_the_gpus_of_a_clusters_other_nodes_are_counted(cluster):
    cluster.add_node(num_cpus=1, num_gpus=3, object_store_memory=2**28, node_ip_address="127.0.0.1")
    assert devices.side_by_side([Execution(backend="ray", address=cluster.address)]) == max(3, len(machine.gpus()))


def test_ray_without_an_address_starts_on_loopback(project, tiny):
    experiment = tiny_experiment(project, tiny("smolvlm"), execution={"backend": "ray"})
    write_experiment(project, experiment)
    run(project, stages=["dataset", "thoughts", "corpus"])
    ton(project, "run", "exp", "--until", "sft")
    assert set(re.findall(r"ip=([\d.]+)", (project.state / "logs/exp/ton/sft.log").read_text())) == {"127.0.0.1"}


def test_smoke_survives_a_lost_node(project, cluster):
    """With more rows than the recipe's, so that there are shards to lose."""
    smoke = yaml.safe_load(recipes()["smoke"].read_text())
    smoke["dataset"] |= {"scenes": 130, "limit": {"train": 200, "test": 4}}
    write_experiment(
        project, smoke | {"execution": {"backend": "ray", "address": cluster.address, "devices": 2}}, "smoke"
    )
    run_and_lose_a_node(project, cluster, "smoke")
    assert sql(project, "select count(*), min(n) from skip_stats") == [(10, 4)]
    counted = "select (select count(distinct example_id) from thoughts) + (select count(*) from rejects)"
    assert sql(project, counted) == [(200,)]
