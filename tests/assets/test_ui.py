"""`ton ui`, driven through the GraphQL API that its pages use."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import requests

from tests.assets.test_states import rows_of
from tests.helpers import TON, nodes, not_fresh, sql, tiny_experiment, ton, write_experiment
from tests.runtime.workers.killing import assert_gone
from ton_assets.executor import PINNED
from ton_pipeline import machine

VLLM = os.environ.get("TON_VLLM_PYTHON") or (machine.has("vllm") and sys.executable)
UNREACHABLE = {"model": "a/b", "dataset": {"source": "scenes", "scenes": 2}, "report": {"baseline": False}}
LAUNCH = """mutation($keys: [AssetKeyInput!]) { launchRun(executionParams: {selector: {
    repositoryLocationName: "ton", repositoryName: "__repository__", jobName: "__ASSET_JOB", assetSelection: $keys
}}) { __typename ... on LaunchRunSuccess { run { id } } } }"""
RUN = "query($id: ID!) { runOrError(runId: $id) { ... on Run { status stepStats { stepKey } } } }"
ASSETS = """{ assetNodes { assetKey { path } description isMaterializable staleStatus kinds groupName tags { key }
    metadataEntries { ... on UrlMetadataEntry { url } } } }"""
LATEST = """query($key: AssetKeyInput!) {
    assetsLatestInfo(assetKeys: [$key]) { latestRun { status endTime } latestMaterialization { timestamp
        metadataEntries { label ... on MarkdownMetadataEntry { mdStr } ... on FloatMetadataEntry { floatValue } }
    } } }"""
LOG = """query($id: ID!) { logsForRun(runId: $id, limit: 1000) {
    ... on EventConnection { events {
        ... on MessageEvent { message } ... on ExecutionStepFailureEvent { error { message } }
    } } } }"""
# Once GRPO has sampled, this notes the process, and holds the step for as long as the file `hold` exists.
HOLDING = """
import os, pathlib, time

def hold(completion, example):
    here = pathlib.Path(__file__).parent
    (here / "sampled").write_text(str(os.getpid()))
    while (here / "hold").exists():
        time.sleep(0.1)
    return 0
"""


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


class Ui:
    def __init__(self, port, server):
        self.server = server
        self.address, self.session = f"http://127.0.0.1:{port}/graphql", requests.Session()
        self.session.trust_env = False

    def ask(self, query, **variables):
        return self.session.post(self.address, json={"query": query, "variables": variables}, timeout=120).json()[
            "data"
        ]

    def assets(self):
        return {"/".join(node["assetKey"]["path"]): node for node in self.ask(ASSETS)["assetNodes"]}

    def description(self, asset):
        return self.assets().get(asset, {}).get("description", "")

    def unsynced(self):
        return [
            name for name, node in self.assets().items() if node["isMaterializable"] and node["staleStatus"] != "FRESH"
        ]

    def tagged(self):
        return [name for name, node in self.assets().items() if {"key": "stale"} in node["tags"]]

    def latest(self, asset):
        return self.ask(LATEST, key={"path": asset.split("/")})["assetsLatestInfo"][0]

    def metadata(self, asset):
        entries = self.latest(asset)["latestMaterialization"]["metadataEntries"]
        return {entry["label"]: entry.get("mdStr", entry.get("floatValue")) for entry in entries}

    def is_red(self, asset):
        """By the rule of Dagster's graph."""
        run, made = self.latest(asset).values()
        return bool(run) and run["status"] == "FAILURE" and float(made["timestamp"]) <= 1000 * run["endTime"]

    def log(self, run):
        return str(self.ask(LOG, id=run)["logsForRun"]["events"])

    def launch(self, assets):
        keys = [{"path": asset.split("/")} for asset in assets]
        return wait_for(lambda: self.ask(LAUNCH, keys=keys)["launchRun"].get("run"))["id"]  # it may be reloading

    def ended(self, run):
        def found():
            state = self.ask(RUN, id=run)["runOrError"]
            return state["status"] in ("SUCCESS", "FAILURE", "CANCELED") and state

        return wait_for(found)


def marked(project, *variables):
    """Every process that has come from the UI, also one that has lost its parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            own = process.environ()
            found += [process] * bool(own.get("TON_TEST_UI") == str(project.root) and all(map(own.get, variables)))
    return found


@contextlib.contextmanager
def serving(project):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"TON_TEST_UI": str(project.root), "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command = [TON, "ui", "--port", str(port)]
    with subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE, env=os.environ | variables) as server:
        try:
            assert b"The UI is at" in server.stdout.readline()
            wait_for((ui := Ui(port, server)).assets)
            yield ui
        finally:
            server.terminate()
    assert_gone(marked(project))


@pytest.mark.slow
def test_editing_running_reverting_and_repairing(project, finished):
    arms = {"arms": {"ton": {}, "two": {"seeds": [0, 1]}}}
    write_experiment(project, finished | {"sft": {"batch_size": 3}, "execution": {"devices": 2}} | arms, "refused")
    write_experiment(project, "model: ~models/x\ndataset: {path: ~data/t.csv}", "broken")
    with serving(project) as ui:
        assets = ui.assets()
        assert "there is no folder" in ui.description("broken/BROKEN_FILE")
        assert sorted(assets["refused/two/seed-1/sft"]["kinds"]) == ["seed-1", "two"]
        own = [name for name, node in assets.items() if node["groupName"] == "exp"]
        run = ui.ended(ui.launch([*own, "refused/dataset", "refused/ton/sft"]))
        assert "exp__ton__sft" in {step["stepKey"] for step in run["stepStats"]}
        assert (run["status"], set(own) & set(ui.unsynced())) == ("FAILURE", set())
        assert "<h1>exp:" in ui.session.get(assets["exp/report"]["metadataEntries"][0]["url"]).text

        for tolerance in (0.3, 0.4):
            write_experiment(project, finished | {"scoring": {"tolerance": tolerance}})
            wait_for(lambda tolerance=tolerance: f"→ {tolerance}." in ui.description("exp/ton/grpo"))
        write_experiment(project, finished | {"corpus": {"dropout": 0.2}})
        wait_for(lambda: ui.description("exp/ton/sft").startswith("Stored already: materializing it is free."))

        write_experiment(project, finished | {"dataset": finished["dataset"] | {"limit": {"test": 2}}})
        write_experiment(project, UNREACHABLE, "broken")
        wait_for(lambda: "broken/dataset" in ui.assets() and "limit" in ui.description("exp/dataset"))
        assert ui.ended(ui.launch(["exp/dataset"]))["status"] == "SUCCESS"
        assert sql(project, "select count(*) from examples where experiment = 'exp'") == [(11,)]


@pytest.mark.slow
def test_after_an_edit_a_failed_run_and_a_revert_the_ui_shows_what_is_true(project, finished):
    write_experiment(project, UNREACHABLE, "never-ran")
    ton(project, "run", "exp")
    columns = "mode, accuracy, skip_rate, mean_tokens, n"
    stored = ton(project, "sql", f"select {columns} from skip_stats order by mode", "--format", "csv").stdout.split()[
        1:
    ]
    stored = [(mode, *map(float, figures)) for mode, *figures in (line.split(",") for line in stored)]

    def shown():
        table = ui.metadata("warehouse")["skip_stats"]
        rows = [[row[name] for name in columns.split(", ")] for row in (rows_of(table) if "|" in table else [])]
        return sorted((mode, *map(float, figures)) for mode, *figures in rows)

    with serving(project) as ui:
        assert shown() == stored and min(row[3] for row in stored) > 0
        assert ui.metadata("exp/ton/sft")["loss"] > 0 and "data:image/png" in ui.metadata("exp/ton/sft")["curves"]
        assert [name for name in ui.unsynced() if not name.startswith("never-ran/")] == []

        write_experiment(project, finished | {"corpus": {"dropout": 0.8}})
        assert {name.split("/")[0] for name in wait_for(ui.tagged)} == {"exp"}
        assert ui.ended(ui.launch(["exp/ton/sft"]))["status"] == "FAILURE"
        assert ui.ended(run := ui.launch(["exp/report"]))["status"] == "FAILURE"
        assert "Materialize its scores first" in ui.log(run) and "ton run" not in ui.log(run)
        assert ui.is_red("exp/ton/sft") and shown() == []

        write_experiment(project, finished)
        wait_for(lambda: shown() == stored and not ui.tagged())
        assert not ui.is_red("exp/ton/sft") and not ui.is_red("exp/report")
        assert [name for name in ui.unsynced() if not name.startswith("never-ran/")] == []


# This holds GRPO in its second step, when the checkpoint of the first is written.
HOLDING_LATER = """
import pathlib, time

def hold(completion, example):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists() and list(here.glob(".ton/cache/checkpoints/*.pt")):
        (here / "held").touch()
        time.sleep(0.1)
    return 0
"""


@pytest.mark.slow
def test_notes_go_during_a_run_a_cancelled_one_resumes_and_ctrl_c_names_the_run_that_it_ends(project, finished):
    ton(project, "run", "exp")
    (project.root / "own.py").write_text(HOLDING_LATER)
    finished["grpo"] |= {"steps": 3, "rewards": ["own.py:hold"]}
    write_experiment(project, finished | {"corpus": {"dropout": 0.2}, "execution": {"checkpoint_seconds": 0}})
    hold, held = project.root / "hold", project.root / "held"
    hold.touch()
    with serving(project) as ui:
        run = ui.launch(ui.tagged())
        wait_for(held.exists)
        wait_for(lambda: "exp/ton/sft" not in ui.tagged())
        assert ui.description("exp/ton/sft").startswith(nodes(project)[3].stage.__doc__)
        assert ui.description("exp/ton/grpo").startswith("Stale: ")
        ui.ask("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run)
        assert ui.ended(run)["status"] == "CANCELED"

        held.unlink()
        run = ui.launch(["exp/ton/grpo"])
        wait_for(lambda: held.exists() and "from the checkpoint after step 1" in ui.log(run))
        ui.server.send_signal(signal.SIGINT)
        assert re.search(f"This ends the run {run[:8]} .exp.*resumes", ui.server.communicate()[0].decode())
    hold.unlink()
    assert "from the checkpoint after step 1" in ton(project, "run", "exp", "--until", "grpo").stderr
    assert sql(project, "select list(step order by step) from training_steps where stage = 'grpo'") == [([1, 2, 3],)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({}, id="embedded", marks=pytest.mark.ci),
        pytest.param({"execution": {"devices": 2}}, id="ranks"),
        pytest.param(
            {"vllm": {"python": VLLM, "gpu_memory": 0.3}, "evaluate": {"engine": "transformers", "max_tokens": 8}},
            id="vllm",
            marks=pytest.mark.skipif(not VLLM, reason="it needs vLLM, or TON_VLLM_PYTHON"),
        ),
        pytest.param(
            {"execution": {"backend": "ray"}},
            id="ray",
            marks=pytest.mark.skipif(not machine.has("ray"), reason="it needs the extra `ray`"),
        ),
    ],
)
def test_a_cancelled_run_leaves_no_process_and_the_next_one_finishes(project, tiny, keys):
    """The second run outlives an edit that breaks its file, and another experiment's run."""
    (project.root / "own.py").write_text(HOLDING)
    experiment = tiny_experiment(project, tiny("wide"), sft=None, **keys)
    experiment["grpo"] |= {"steps": 1, "rewards": ["own.py:hold"]}
    write_experiment(project, experiment)
    hold, sampled = project.root / "hold", project.root / "sampled"
    hold.touch()
    with serving(project) as ui:
        run = ui.launch(["exp/dataset", "exp/ton/grpo"])
        wait_for(sampled.exists)
        working = marked(project, PINNED)
        assert int(wait_for(sampled.read_text)) in {process.pid for process in working}
        ui.ask("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run)
        assert ui.ended(run)["status"] == "CANCELED"
        assert_gone([*working, *marked(project, PINNED)])
        assert "grpo" in not_fresh(project)

        sampled.unlink()
        run = ui.launch(["exp/ton/grpo"])
        wait_for(sampled.exists)
        write_experiment(project, UNREACHABLE, "other")
        ton(project, "run", "other", "--until", "dataset")
        write_experiment(project, "model: [")
        hold.unlink()
        assert ui.ended(run)["status"] == "SUCCESS"
        assert sql(project, "select experiment, stage from artifacts order by all") == [
            ("exp", "dataset"),
            ("exp", "grpo"),
            ("other", "dataset"),
        ]
