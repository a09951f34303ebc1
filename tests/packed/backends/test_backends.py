"""Every backend computes what transformers does, and the product stands without the one for CPUs."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed import attention
from ton_pipeline.packed.forwards import set_forward, temporary_forwards
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model

BACKENDS = ROOT / "ton_pipeline/packed/backends"


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_a_pass_has_the_log_probabilities_and_gradients_of_transformers(
    project, tiny, each_backend, family, monkeypatch
):
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 20)  # so that there are both masked and causal blocks
    source = model_source(project, tiny(family))
    model = trainable_model(source, "base", Tuning(rank=2, vision=True), 0).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data += 0.02 * torch.randn_like(weight)
    prompts = [source.prompter.prompt(example(project.root, n), think_prompt) for n in range(2)]
    rows = [(prompt, source.prompter.target(text)) for prompt in prompts for text in ("One.", "Once.", "Two. " * 6)]

    def scored(runner):
        log_probs = torch.cat(runner.log_probs(model, rows, 0.8))
        gradients = torch.autograd.grad(log_probs.mean(), trained, materialize_grads=True)
        return log_probs, torch.cat([each.flatten() for each in gradients])

    plain = scored(PlainModel(model, source.prompter))
    ours = scored(source.packed(model, train_vision=True))
    for mine, right in zip(ours, plain, strict=True):
        assert (mine - right).norm() < 1e-4 * right.norm()


def test_only_its_own_files_and_the_choice_of_a_backend_name_the_cpu_backend():
    naming = re.compile(r"backends\.cpu\b|backends import .*\bcpu\b")
    files = [file for folder in ("ton_pipeline", "assets", "tests") for file in (ROOT / folder).rglob("*.py")]
    outside = [file for file in files if "/backends/cpu/" not in file.as_posix()]
    assert [file for file in outside if naming.search(file.read_text())] == [BACKENDS / "__init__.py"]


def test_the_package_alone_and_without_its_cpu_folder_gives_a_cpu_the_plain_backend(tmp_path):
    copy = shutil.copytree(BACKENDS.parent, tmp_path / "ton_pipeline/packed", ignore=shutil.ignore_patterns("cpu"))
    (copy / "backends/cpu/__pycache__").mkdir(parents=True)  # as `git rm` leaves it
    (copy.parent / "__init__.py").touch()
    code = (
        "import torch; from ton_pipeline.packed import backends, decoding;"
        "print(backends.__file__, backends.backend_for(torch.device('cpu')) is backends.Backend)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == f"{copy / 'backends/__init__.py'} True", done.stderr


def test_temporary_forwards_keep_hooks_and_end_with_their_block_even_if_it_fails():
    plain, altered, ones = torch.nn.Identity(), torch.nn.Identity(), torch.ones(1)
    set_forward(altered, lambda layer, inputs: inputs * 2)
    plain.register_forward_hook(lambda layer, inputs, output: output + 10)
    with pytest.raises(ZeroDivisionError), temporary_forwards({plain: torch.neg, altered: torch.neg}):
        assert (plain(ones), altered(ones)) == (9, -1)
        raise ZeroDivisionError
    assert (plain(ones), altered(ones)) == (11, 2)
