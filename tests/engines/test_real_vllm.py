"""Real vLLM, offline and as a server."""

import json
import os
import shutil
import socket
import subprocess
import time

import pytest
import requests

from tests.engines.tiny_experts import tiny_experts
from tests.engines.vllm_here import PYTHON, needs_vllm
from tests.helpers import (
    example,
    model_source,
    noisy_rewards,
    picture,
    run,
    sql,
    tiny_experiment,
    write_csv,
    write_experiment,
)
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines import factory as opening
from ton_pipeline.engines.server import ServerEngine
from ton_pipeline.packed.sequences import Cutoff, Request
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Server
from ton_pipeline.runtime.workers.supervisor import kill_tree
from ton_pipeline.training import losses

pytestmark = [pytest.mark.slow, needs_vllm]
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENGINES = ["vllm", "server"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ON_A_CPU.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def serve(tmp_path):
    """A function from an engine and a model to the experiment's keys for it."""
    started = []

    def start(engine, model, *flags):
        if engine == "vllm":
            return {"vllm": {"python": PYTHON, "gpu_memory": 0.3}}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [
            PYTHON,
            "-P",
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(model),
            "--host=127.0.0.1",
            f"--port={port}",
        ]
        command += ["--dtype=float32", "--max-model-len=1024", "--enforce-eager", "--gpu-memory-utilization=0.3"]
        command += ["--logprobs-mode=processed_logprobs", '--limit-mm-per-prompt={"image": 1, "video": 0}', *flags]
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_HOST_IP": "127.0.0.1"}
        variables["GLOO_SOCKET_IFNAME"] = "lo"
        started.append(subprocess.Popen(command, env=os.environ | variables, start_new_session=True))
        while started[-1].poll() is None:
            try:
                requests.get(f"http://127.0.0.1:{port}/health", timeout=5).raise_for_status()
                return {"server": {"url": f"http://127.0.0.1:{port}/v1"}}
            except requests.RequestException:
                time.sleep(0.5)
        raise AssertionError("vllm serve ended")

    yield start
    for process in started:
        kill_tree(process.pid)
        process.wait()


@pytest.fixture
def gaps(monkeypatch):
    """For each pass, how far vLLM's log-probabilities are from the trainer's."""
    weigh, found = losses.importance_weights, []

    def spy(ours, theirs, most):
        found.append(float((ours - theirs).detach().abs().max()))
        return weigh(ours, theirs, most)

    monkeypatch.setattr(losses, "importance_weights", spy)
    return found


def on(engine, experiment, *sections):
    return experiment | {name: experiment.get(name, {}) | {"engine": engine} for name in sections}


def assert_same_predictions(project, embedded):
    query = (
        'select completion, truncated, prompt_tokens, p_skip from predictions order by "checkpoint", mode, example_id'
    )
    ours, theirs = sql(embedded, query), sql(project, query)
    assert len({row[0] for row in ours}) > 3
    assert [row[:3] for row in theirs] == [row[:3] for row in ours]
    assert [row[3] for row in theirs] == [row[3] and pytest.approx(row[3], rel=0.05) for row in ours]


def run_smolvlm_on_both(tmp_path, serve, engine, *stages):
    """Two projects that have run these stages: one on the engine, and one on the embedded engine."""
    experiment = {
        "model": SMOLVLM,
        "precision": "float32",
        "image": {"max_pixels": 262144},
        "dataset": {"source": "scenes", "scenes": 12, "fractions": {"test": 0.3}, "limit": {"train": 8, "test": 2}},
        "thoughts": {"temperature": 0, "max_tokens": 24, "max_rejected": 1},
        "grpo": None,
        "evaluate": {"checkpoints": ["base"], "max_tokens": 20},
    }
    embedded, project = Project(tmp_path / "a"), Project(tmp_path / "b")
    write_experiment(embedded, on("transformers", experiment, "thoughts", "evaluate"))
    options = '--mm-processor-kwargs={"do_image_splitting": false, "size": {"longest_edge": 512}}'
    write_experiment(project, on(engine, experiment | serve(engine, SMOLVLM, options), "thoughts", "evaluate"))
    for each in (embedded, project):
        run(each, stages=("dataset", *stages))
    assert sql(project, "select distinct engine from artifacts where engine is not null") == [(engine,)]
    return project, embedded


@pytest.mark.parametrize("engine", ENGINES)
def test_thoughts_of_the_real_smolvlm_agree_with_the_embedded_engine(tmp_path, serve, engine):
    project, embedded = run_smolvlm_on_both(tmp_path, serve, engine, "thoughts")
    assert sql(project, "select count(*) > 1 from thoughts where origin = 'reverse'") == [(True,)]
    assert sql(project, "from thoughts") == sql(embedded, "from thoughts")


@pytest.mark.parametrize("engine", ENGINES)
def test_evaluation_of_the_real_smolvlm_agrees_with_the_embedded_engine(tmp_path, serve, engine):
    assert_same_predictions(*run_smolvlm_on_both(tmp_path, serve, engine, "predictions", "scores"))


def sampling_on(engine, project, model, serve, **tuning):
    """Qwen2.5-VL, with images of two sizes under a pixel limit that only we know of."""
    method = tuning["method"]
    experiment = tiny_experiment(project, model, sft=None, tuning=tuning, image={"max_pixels": 12544})
    for index, size in enumerate([(320, 240), (1920, 1080)] * 6):
        picture(index).resize(size).save(project.root / "data" / f"{index}.png")
    experiment["grpo"] |= {
        "steps": 3,
        "generations": 4,
        "learning_rate": 0.003 if method == "lora" else 0.0002,
        "temperature": 0.8,
        "rewards": noisy_rewards(project),
    }
    experiment["evaluate"] = {"checkpoints": ["grpo", "base"], "modes": ["auto", "skip"], "max_tokens": 28, "timed": 1}
    options = '--mm-processor-kwargs={"min_pixels": 3136, "max_pixels": 12544}'
    return on(engine, experiment | serve(engine, model, options, *["--enable-lora"] * (method == "lora")), "grpo")


@pytest.mark.parametrize(
    ("engine", "method"),
    [
        pytest.param("vllm", "full", marks=pytest.mark.ci),
        pytest.param("vllm", "lora", marks=pytest.mark.ci),
        ("server", "full"),
        ("server", "lora"),
    ],
)
def test_rollouts_follow_the_trained_weights(project, tiny, serve, gaps, engine, method):
    write_experiment(project, sampling_on(engine, project, tiny("wide"), serve, method=method))
    run(project, stages=["dataset", "grpo"])
    assert len(gaps) == 6
    assert 0 < max(gaps) < 0.01
    assert sql(project, "select max(kl) > 0.01 from training_steps") == [(True,)]  # so stale weights would show
    assert sql(project, "select count(distinct completion) from rollouts") == [(24,)]


@pytest.mark.ci
def test_a_mixture_of_experts_trains_on_rollouts_from_vllm_and_is_evaluated_there(project, shared, tiny, serve, gaps):
    experiment = tiny_experiment(project, tiny_experts(shared, tiny), sft=None, **serve("vllm", None))
    rows = [(f"What is {n} + 1?", n + 1, "train" if n < 9 else "test") for n in range(13)]
    write_csv(project.root / "data/t.csv", [("question", "answer", "split"), *rows])
    experiment["grpo"] |= {"steps": 3, "generations": 4, "learning_rate": 0.003, "rewards": noisy_rewards(project)}
    experiment["evaluate"] |= {"checkpoints": ["grpo", "base"], "modes": ["auto", "skip"], "max_tokens": 16}
    write_experiment(project, experiment)
    run(project)
    assert sql(project, "select distinct engine from artifacts where engine is not null") == [("vllm",)]
    assert len(gaps) == 6
    assert 0 < max(gaps) < 0.01
    assert sql(project, "select max(kl) > 0.01 from training_steps") == [(True,)]  # so stale weights would show
    embedded = Project(shutil.copytree(project.root, project.root.with_name(f"{project.root.name}-embedded")))
    write_experiment(embedded, on("transformers", experiment, "evaluate"))
    run(embedded)
    assert_same_predictions(project, embedded)


@pytest.mark.ci
def test_a_server_steers_a_model_that_thinks_with_each_requests_seed_and_cutoff(project, tiny, serve):
    source = model_source(project, tiny("wide_thinking"))
    prompter, limits = source.prompter, f"--mm-processor-kwargs={json.dumps(source.prompter.image_options)}"
    keys = serve("server", source.folder, limits, "--enable-scale-out", "--reasoning-parser=qwen3")
    server, ours = ServerEngine(Server(**keys["server"]), source), opening.local_engine(source)
    project.state.mkdir(exist_ok=True)
    server.use(source.folder)
    server.refuse_raw_log_probs(prompter.prompt(example(project.root, 0, images=0), think_prompt))
    for images in (0, 1):
        prompt = prompter.prompt(example(project.root, 0, images=images), think_prompt)
        steering = [*map(prompter.forcing.steer, ("auto", "think", "skip")), (prompter.encode("<think>\nSo\n\n"), ())]
        requests = [Request(prompt, 0, *each) for each in steering]
        theirs, mine = server.generate(requests, 24, 0), ours.generate(requests, 24, 0)
        assert [each.ids for each in theirs] == [each.ids for each in mine]
        assert theirs[2].forced_log_probs == pytest.approx(mine[2].forced_log_probs, abs=0.01)

        sampled = [Request(prompt, 1), Request(prompt, 2), Request(prompt, 3, cutoff=Cutoff(top_k=1))]
        drawn = [each.ids for each in server.generate(sampled, 24, 1)]
        assert drawn[0] != drawn[1] == server.generate(sampled[1:2], 24, 1)[0].ids
        assert drawn[2] == mine[0].ids


@pytest.mark.parametrize("tuning", [{"method": "lora"}, {"method": "full"}, {"method": "lora", "bits": 4}], ids=str)
@pytest.mark.parametrize("engine", ENGINES)
def test_checkpoints_are_evaluated_as_by_the_embedded_engine(
    project, tmp_path_factory, tiny, serve, monkeypatch, engine, tuning
):
    experiment = on("transformers", sampling_on(engine, project, tiny("wide"), serve, **tuning), "grpo")
    starts, start = [], opening.vllm_engine
    monkeypatch.setattr(opening, "vllm_engine", lambda *given: starts.append(given) or start(*given))
    write_experiment(project, on(engine, experiment, "evaluate"))
    run(project)
    assert len(starts) == (engine == "vllm") or "bits" in tuning
    embedded = Project(shutil.copytree(project.root, tmp_path_factory.mktemp("embedded"), dirs_exist_ok=True))
    write_experiment(embedded, on("transformers", experiment, "evaluate"))
    assert run(embedded) == ["exp/ton/predictions", "exp/ton/scores"]
    assert_same_predictions(project, embedded)


@pytest.mark.parametrize("family", ["wide_thinking", "wide_instruct"])
def test_a_native_block_and_trained_think_tokens_reach_vllm(project, tmp_path_factory, tiny, serve, gaps, family):
    experiment = sampling_on("vllm", project, tiny(family), serve, method="lora")
    experiment["sft"] = {"steps": 3, "batch_size": 4, "learning_rate": 0.01}
    experiment["grpo"] |= {"steps": 1, "think_price": 0.1, "max_tokens": 28}
    experiment["dataset"]["fractions"] = {"validation": 0.4}
    experiment["evaluate"] |= {"checkpoints": ["grpo"], "modes": ["auto", "think", "skip"], "splits": ["test"]}
    write_experiment(project, on("vllm", experiment, "evaluate"))
    run(project)
    assert 0 < max(gaps) < 0.01
    embedded = Project(shutil.copytree(project.root, tmp_path_factory.mktemp("embedded"), dirs_exist_ok=True))
    write_experiment(embedded, on("transformers", experiment, "evaluate"))
    run(embedded)
    query = "select completion, prompt_tokens, round(ln(p_skip), 1) from predictions order by mode, example_id"
    assert sql(project, query) == sql(embedded, query)
