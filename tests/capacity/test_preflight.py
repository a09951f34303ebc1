import json
import shutil
from types import SimpleNamespace

import pytest

from tests.helpers import artifact, nodes, run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline import machine
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.errors import TonError
from ton_pipeline.models.loading import ModelSource

SERVER = {"url": "http://127.0.0.1:1/v1", "api_key_env": "TON_TEST_UNSET"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"execution": {"devices": 3}}, "sft.batch_size is 4, which does not divide among 3 devices. Make it 6"),
        ({"execution": {"backend": "ray"}}, "--extra ray"),
        ({"evaluate": {"engine": "vllm"}}, "exp/ton/predictions asks for vLLM, which is not installed"),
        ({"vllm": {"python": "gone/python"}}, "vllm.python: there is no interpreter"),
        ({"report_to": ["wandb"]}, "`wandb` is not installed"),
        ({"thoughts": {"teacher": "big"}, "server": SERVER}, "that environment variable is not set"),
    ],
)
def test_what_cannot_work_is_refused_before_any_stage(project, tiny, monkeypatch, override, message):
    monkeypatch.setattr(machine, "has", lambda package: False)
    monkeypatch.setattr(machine, "gpus", list)
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), **override))
    with pytest.raises(TonError, match=message):
        preflight(project, nodes(project))


@pytest.fixture
def short_context(project, tiny):
    file = shutil.copytree(tiny("talking"), project.root / "model") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"]["max_position_embeddings"] = 400
    file.write_text(json.dumps(config))
    return tiny_experiment(project, "model", thoughts={"max_tokens": 30, "temperature": 0})


@pytest.mark.parametrize("section", ["grpo", "evaluate"])
def test_a_later_stages_overlong_prompt_is_refused_before_any_weights_load(
    project, short_context, monkeypatch, section
):
    monkeypatch.delattr(ModelSource, "load")
    write_experiment(project, short_context | {section: {"max_tokens": 350}})
    with pytest.raises(TonError, match=f"`{section}.max_tokens` at 350, that is over the model's context of 400"):
        run(project, stages=("dataset", "thoughts"))


def test_one_overlong_training_row_is_set_aside_and_the_others_keep_their_thoughts(project, short_context):
    rows = [(f"{i}.png", "How many?" * (99 if i == 7 else 1), i, "train" if i < 9 else "test") for i in range(12)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split"), *rows])
    write_experiment(project, short_context)
    run(project)
    assert sql(
        project, "select stage, answer from rejects r join examples on r.source_row = example_id order by 1"
    ) == [
        ("grpo", "7"),
        ("thoughts", "7"),
    ]
    assert sql(project, "select count(*), count(distinct example_id) from thoughts") == [(8, 8)]


def test_too_little_disk_is_refused(project, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), tuning={"method": "full"}))
    with pytest.raises(TonError, match="for models and checkpoints"):
        run(project, stages=("dataset", "thoughts"))


def test_a_loss_that_is_not_finite_stops_with_advice(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), sft={"steps": 9, "learning_rate": 1e30}))
    with pytest.raises(TonError, match=r"not finite at step \d\. Lower `sft.learning_rate`"):
        run(project)
    assert artifact(project, "sft") is None


def test_a_models_own_code_runs_only_when_the_experiment_says_so(project, tiny):
    folder, ran = shutil.copytree(tiny("llava"), project.root / "model"), project.root / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlavaConfig\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(LlavaConfig):\n    model_type = 'own'\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Own"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    experiment = tiny_experiment(project, "model")
    write_experiment(project, experiment)
    with pytest.raises(TonError, match="set `trust_remote_code: true`"):
        run(project)
    assert not ran.exists()
    write_experiment(project, experiment | {"trust_remote_code": True})
    run(project, stages=["thoughts"])
    assert ran.exists()
