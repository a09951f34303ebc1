"""Each newer family's fast path against transformers' own forward pass and `generate`."""

import pytest
import torch

from tests.helpers import example, model_source
from tests.tiny_models import NEWER_FAMILIES
from tests.training.test_equals_stock_trl import GROUPS, TUNINGS, assert_same, disturb, grpo_step, tasks
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.families import ADAPTED
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed import attention, backends, kv_cache
from ton_pipeline.packed.backends.cuda import kv_cache as fixed_cache
from ton_pipeline.packed.backends.cuda.backend import EmulatedCudaBackend
from ton_pipeline.packed.sequences import Request
from ton_pipeline.training import losses
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model


@pytest.mark.parametrize("tuning", [Tuning(rank=4, vision=True), TUNINGS["vision"]], ids=["lora", "full"])
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_loss_and_gradients_equal_the_plain_ones(project, tiny, family, tuning, monkeypatch):
    source, results, lora = model_source(project, tiny(family)), [], tuning.method == "lora"
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 256 if lora else 20)
    prompts = [task.prompt for task in tasks(source, project.root, images=1 + lora)]
    rows = [(p, source.prompter.target(text)) for p, group in zip(prompts[:3], GROUPS, strict=False) for text in group]
    for fast in (True, False):
        model = trainable_model(source, "base", tuning, 0).eval()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        disturb(model)
        runner = source.runnable(model, train_vision=True) if fast else PlainModel(model, source.prompter)
        assert isinstance(runner, PlainModel) != fast
        scored = runner.log_probs(model.train(), rows, 0.8)  # a trainer changes the mode after the runner is made
        sum(
            losses.policy_loss(row[None], torch.tensor([n % 3 - 0.7])).mean() for n, row in enumerate(scored)
        ).backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        results.append((torch.cat(scored).detach(), gradients))
    torch.testing.assert_close(results[0][0], results[1][0], atol=2e-4, rtol=0)
    assert_same(*((float(log_probs.mean()), gradients) for log_probs, gradients in results))
    assert any("vis" in name and each.any() for name, each in gradients.items()) == source.prompter.sees


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_decoding_equals_generate(project, tiny, family, monkeypatch):
    monkeypatch.setattr(fixed_cache, "FEWEST_ROWS", 2)
    monkeypatch.setattr(kv_cache, "FIRST_COLUMNS", 4)
    source = model_source(project, tiny(family))
    prompter, engine = source.prompter, local_engine(source)
    engine.model.model.train().eval()  # as between two steps of GRPO
    examples = [example(project.root, n // 2, "How many" + " red" * n, images=int(prompter.sees)) for n in range(3)]
    modes = [(prompter.target("3"), ()), *map(prompter.forcing.steer, ("auto", "think", "skip"))]
    modes.append((prompter.target("Longer than any window of these models."), ()))
    requests = [Request(p, 0, *mode) for p in (prompter.prompt(e, think_prompt) for e in examples) for mode in modes]
    plain, as_on_a_cpu = (
        GenerateEngine(source.load(), prompter).generate(requests, 40, 0),
        engine.generate(requests, 40, 0),
    )
    monkeypatch.setattr(backends, "backend_for", lambda device: EmulatedCudaBackend)
    for ours in (as_on_a_cpu, local_engine(source).generate(requests, 40, 0)):
        assert [each.ids for each in ours] == [each.ids for each in plain]
        for mine, theirs in zip(ours, plain, strict=True):
            assert mine.forced_log_probs == pytest.approx(theirs.forced_log_probs, abs=2e-4)


@pytest.mark.parametrize(("family", "tuning"), [("gemma3", "lora"), ("llava", "full")])
def test_a_step_equals_stock_trls_with_a_fast_path_or_without(project, tiny, family, tuning):
    assert_same(*(grpo_step(project, tiny(family), TUNINGS[tuning], 0.04, ours=ours) for ours in (True, False)))


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_trainer_and_its_reference_keep_the_packed_linear_attention(project, tiny, tuning, monkeypatch):
    fast = grpo_step(project, tiny("qwen3_5"), TUNINGS[tuning], 0.04, ours=True)
    monkeypatch.setattr(ModelSource, "runnable", lambda source, model, **_: PlainModel(model, source.prompter))
    assert_same(fast, grpo_step(project, tiny("qwen3_5"), TUNINGS[tuning], 0.04, ours=True))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma4"])
def test_vllm_is_told_of_every_layer_that_an_adapter_has(project, tiny, family):
    model = trainable_model(model_source(project, tiny(family)), "base", Tuning(rank=2), 0)
    names = {name.rpartition(".")[2] for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    assert {"q_proj"} < names <= set(ADAPTED.split())
