"""For every family and tuning method: a step of training, saving, loading, and the handing of the weights to vLLM."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines.tiny_experts import tiny_experts
from tests.engines.vllm_here import PYTHON, needs_vllm
from tests.helpers import artifact, example, made_once, model_source, run, tiny_experiment, write_experiment
from tests.tiny_models import FAMILIES, NEWER_FAMILIES, TEXT_FAMILIES
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines.vllm_offline import vllm_environment
from ton_pipeline.models.loading import Checkpoint
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Request
from ton_pipeline.project import Project
from ton_pipeline.training.grpo import sharing
from ton_pipeline.training.own_engine import own_engine
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import save_weights, trainable_model

CASES = [
    (family, method)
    for family in (*FAMILIES, *TEXT_FAMILIES, *NEWER_FAMILIES, "llava", "experts")
    for method in ("lora", "full")
]


def as_published(model, folder):
    """The Hub's checkpoints have one more level in the tower's names, which transformers drops and vLLM expects."""
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    renamed = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each.clone() for name, each in weights.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def trained(shared, tiny):
    """A function from a case to its base model, and a folder with what a step of training leaves.

    `checkpoint` is what a stage stores, `saved` what transformers writes once it is loaded, and `sent` what vLLM gets.
    """

    def train(base, method, folder):
        source = model_source(Project(folder), base)
        folder.mkdir()
        prompt = source.prompter.prompt(example(folder, 0, images=int(source.prompter.sees)), think_prompt)
        rows = [(prompt, source.prompter.target("It is 3."))]
        model = trainable_model(source, "base", Tuning(method=method), 0)
        runnable = source.runnable(model)
        (before := runnable.log_probs(model, rows)[0].sum()).neg().backward()
        torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-3).step()
        save_weights(model, folder / "checkpoint")
        with closing(sharing.room_for(model, folder / "memory")) as memory:
            sharing.share(model, memory)
            shutil.copytree(memory.folder, folder / "sent")
        source.checkpoints["step"] = Checkpoint(folder / "checkpoint", None, own_tower=False)
        loaded = source.load("step")
        loaded.save_pretrained(folder / "saved")
        after = [source.runnable(each).log_probs(each, rows)[0].sum().item() for each in (model, loaded)]
        (folder / "log_probs.json").write_text(json.dumps([before.item(), *after]))

    def of(family, method):
        base = tiny_experts(shared, tiny) if family == "experts" else tiny(family)
        if family in ("gemma3", "llava"):
            base = made_once(shared / f"published-{family}", lambda folder: as_published(tiny(family), folder))
        return base, made_once(shared / f"trained-{family}-{method}", lambda folder: train(base, method, folder))

    return of


@pytest.mark.parametrize(("family", "method"), CASES)
def test_a_trained_model_loads_as_it_was_and_is_sent_as_it_is_saved(trained, family, method):
    base, folder = trained(family, method)
    before, after, loaded = json.loads((folder / "log_probs.json").read_text())
    assert after > before + 0.1
    assert loaded == pytest.approx(after, abs=2e-3)
    published, saved, sent = (
        load_file(each / "model.safetensors") for each in (base, folder / "saved", folder / "sent")
    )
    assert sent.keys() == saved.keys() == published.keys()
    torch.testing.assert_close(sent, saved)


def test_a_fully_tuned_gemma_4_keeps_its_buffers_through_sft_and_grpo(project, tiny):
    base = shutil.copytree(tiny("gemma4"), project.root / "model")
    model = model_source(project, base).load()
    model.get_decoder().layers[0].layer_scalar.fill_(0.5)
    model.save_pretrained(base)
    write_experiment(project, tiny_experiment(project, base, tuning={"method": "full"}))
    run(project, stages=["dataset", "thoughts", "corpus", "sft", "grpo"])
    weights = load_file(artifact(project, "grpo").folder / "model/model.safetensors")
    assert weights["model.language_model.layers.0.layer_scalar"] == 0.5


def test_the_copy_that_a_sharded_trainer_samples_from_follows_its_weights_and_buffers(project, tiny):
    source = model_source(project, tiny("gemma4"))
    model = source.load()
    engine = own_engine(
        SimpleNamespace(source=source, start="base", sharded=True, tuning=Tuning()), model, source.packed(model)
    )
    model.get_decoder().layers[0].layer_scalar.fill_(0.1)
    model.get_decoder().norm.weight.data.neg_()
    requests = [Request(source.prompter.prompt(example(project.root, 0), think_prompt), forced=(50, 51))]
    assert engine.generate(requests, 4, 0) == PackedDecoder(source.packed(model)).generate(requests, 4, 0)


@pytest.mark.slow
@pytest.mark.ci
@needs_vllm
def test_vllms_loader_takes_every_weight(trained, tmp_path):
    cases = {}
    for family, method in CASES:
        base, folder = trained(family, method)
        as_adapter = method == "lora" and family not in ("llava", "experts")
        adapter = list(load_file(folder / "checkpoint/adapter_model.safetensors")) if as_adapter else []
        folders = {"base": str(base), "saved": str(folder / "saved"), "sent": str(folder / "sent")}
        cases[f"{family} {method}"] = folders | {"adapter": adapter}
    (file := tmp_path / "cases.json").write_text(json.dumps(cases))
    subprocess.run([PYTHON, "-P", Path(__file__).with_name("vllm_loader.py"), file], env=vllm_environment(), check=True)
    assert json.loads(file.read_text()) == {name: [] for name in cases}
