"""What ships is what was evaluated: as whole weights, or as an adapter on top of the base model."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import job_of, made_once, run, sql, tiny_experiment, write_csv, write_experiment
from tests.serving.exports import bare_asker
from ton_pipeline import Model, TonError
from ton_pipeline.cli.export import export_arm
from ton_pipeline.engines import factory
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.serving.loading import Export
from ton_pipeline.stages.inputs import model_of


def train(project, model, **tuning):
    experiment = tiny_experiment(project, model, precision="bfloat16", grpo=None, tuning=tuning)
    rows = [(f"What is {'1 + ' * n}1?", 1, "Ones.", "train" if n < 4 else "test") for n in range(6)]
    write_csv(project.root / "data/t.csv", [("question", "answer", "thought", "split"), *rows])
    experiment["sft"] |= {"steps": 4, "learning_rate": 0.01}
    experiment["evaluate"] |= {"checkpoints": ["sft"], "max_tokens": 24, "batch_size": 1}
    write_experiment(project, experiment)
    run(project)


@pytest.fixture
def trained(project, shared, tiny):
    """A LoRA in bfloat16, where merging rounds. It is exported to `whole` and to `adapter`."""
    made = made_once(shared / "lora-bfloat16", lambda root: train(Project(root), tiny("llama")))
    shutil.copytree(made, project.root, dirs_exist_ok=True)
    for name in ("whole", "adapter"):
        export_arm(project, "exp", project.root / name, None, None, adapter=name == "adapter")
    return project


def assert_same_weights(one, other):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (one, other))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert {weight.dtype for weight in ours.values()} == {torch.bfloat16}


def test_vllm_evaluates_and_serves_the_weights_that_ship(trained, monkeypatch):
    job, given = job_of(trained, "predictions"), []
    source = model_of(job)
    source.engine = "vllm"
    monkeypatch.setattr(factory, "vllm_engine", lambda _, __, weights, *rest, **more: given.append(weights))
    with factory.open_engine(source, job.placement, "sft", factory.RequestLimits(64, 0)):
        assert_same_weights(*given, trained.root / "whole")
    with Export(trained.root / "adapter").whole_model() as merged:
        assert_same_weights(merged, trained.root / "whole")
    assert not merged.exists()


def test_an_adapter_holds_only_the_change_and_answers_as_evaluated(trained, tiny, shared):
    folder = trained.root / "adapter"
    assert [file.name for file in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert [file.name for file in folder.iterdir() if bytes(shared) in file.read_bytes()] == []
    model, in_peft, in_transformers = (
        Model(folder),
        bare_asker(folder, tiny("llama")),
        bare_asker(trained.root / "whole"),
    )
    rows = sql(trained, "select question, mode, completion from predictions join examples using (example_id)")
    assert [model.ask(None, question, mode).completion for question, mode, _ in rows] == [row[2] for row in rows] != []
    assert [in_peft(row[0]) for row in rows[:2]] == [in_transformers(row[0]) for row in rows[:2]]


def test_an_adapter_goes_on_no_other_model_than_its_own(trained, tiny, monkeypatch):
    folder, moved = trained.root / "adapter", shutil.copytree(tiny("llama"), trained.root / "moved")
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(trained.root / "another-machine"))
    with pytest.raises(TonError, match=r"goes on the model `llama`\. Name that model's folder in `--base`"):
        Model(folder)
    assert Model(folder, base=moved).ask(None, "1?") == Model(trained.root / "whole").ask(None, "1?")
    weights = {name: weight.clone() for name, weight in load_file(moved / "model.safetensors").items()}
    weights["model.layers.1.self_attn.q_proj.weight"] *= 1.01
    save_file(weights, moved / "model.safetensors")
    with pytest.raises(TonError, match="has other weights than `llama`"):
        Model(folder, base=moved)
    with pytest.raises(TonError, match="takes no base model"):
        Model(trained.root / "whole", base=moved)
    os.truncate(folder / "adapter_model.safetensors", 100)
    with pytest.raises(TonError, match=r"damaged file, adapter_model\.safetensors"):
        Model(folder, base=tiny("llama"))


def test_a_base_model_on_the_hub_is_taken_at_its_commit(trained, tiny, monkeypatch):
    file, asked = trained.root / "adapter/ton.json", []
    settings = read_json(file)
    write_json(file, settings | {"base": settings["base"] | {"name": "some/model", "commit": "abc"}})
    monkeypatch.setattr(
        "ton_pipeline.serving.adapters.snapshot_download",
        lambda name, revision, **_: asked.append((name, revision)) or tiny("llama"),
    )
    assert Model(file.parent).ask(None, "1?").tokens and asked == [("some/model", "abc")]


def test_a_fully_tuned_model_is_no_adapter(project, tiny):
    train(project, tiny("llama"), method="full")
    with pytest.raises(TonError, match=r"`tuning\.method: full`.*without that flag"):
        export_arm(project, "exp", project.root / "out", None, None, adapter=True)
    assert not (project.root / "out").exists()
