"""Each piece of the CPU's tuning against the plain computation."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.bench.stopwatch import operation_counter
from ton_pipeline.packed.backends import backend_for, lora
from ton_pipeline.packed.backends.cpu import attention, backend, llama_layer, onednn, softmax
from ton_pipeline.packed.backends.cpu.fused_linear import FusedLinear
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Request
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model


def test_a_cpu_gets_its_backend():
    assert backend_for(torch.device("cpu")) is backend.CpuBackend


@pytest.mark.parametrize("masked", [False, True])
def test_attention_by_matmuls_equals_the_fused_kernel(monkeypatch, masked):
    monkeypatch.setattr(attention, "SCORES", 150)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(2, *shape, 8, generator=generator) for shape in ((6, 5), (3, 7), (3, 7)))
    mask = torch.ones(5, 7, dtype=torch.bool).tril(2) if masked else None
    fused = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    assert torch.allclose(attention.by_matmuls(query, key, value, mask, 0.3), fused, atol=1e-5)


def test_a_long_branch_attends_as_under_its_mask(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, *shape, 8, generator=generator) for shape in ((6, 9), (3, 12), (3, 12)))
    masks = None, torch.ones(9, 12, dtype=torch.bool).tril(3)
    for square_tokens in (2, 256):
        monkeypatch.setattr(attention, "SQUARE_TOKENS", square_tokens)
        with FlopCounterMode(display=False):  # as the benchmark runs it
            torch.testing.assert_close(*(attention.block_attention(query, key, value, mask, 0.3) for mask in masks))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_on_onednn_equals_torchs_own(frozen):
    torch.manual_seed(0)
    plain, inputs, results = torch.nn.Linear(128, 192).requires_grad_(not frozen), torch.randn(2, 50, 256), []
    onednn.use_in(fast := copy.deepcopy(plain))
    for layer in (plain, fast):
        output = layer((own := inputs.clone().requires_grad_())[..., ::2])
        (output.sum() + output[0].square().sum()).backward()
        results.append([output, own.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2"])
def test_a_layer_in_four_matmuls_equals_transformers_own(project, tiny, monkeypatch, family, checkpointing):
    source, results, calls = model_source(project, tiny(family)), [], []
    model, rotate = trainable_model(source, "base", Tuning(rank=2), 0).train(), llama_layer.rotated_heads
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("lora" in name or "bias" in name or "norm" in name)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    packed, trained = source.packed(model), [weight for weight in model.parameters() if weight.requires_grad]
    prompt = source.prompter.prompt(example(project.root, 0, images=int(source.prompter.sees)), think_prompt)
    rows = [(prompt, source.prompter.target(text)) for text in ("One, two.", "One, three.")]
    monkeypatch.setattr(llama_layer, "rotated_heads", lambda *given: calls.append(1) or rotate(*given))
    for precisions in ((), (torch.float32,)):
        monkeypatch.setattr(backend, "FUSED_PASS_DTYPES", precisions)
        log_probs = torch.cat(packed.log_probs(model, rows))
        gradients = torch.autograd.grad(log_probs.sum(), trained)
        with torch.no_grad(), model.disable_adapter():
            results.append([log_probs, gradients, packed.log_probs(model, rows)])
        assert bool(calls) == bool(precisions)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["smolvlm", "smolvlm2", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_a_frozen_tower_equals_transformers_own_and_is_left_as_it_was(project, tiny, monkeypatch, family):
    source, calls, forward = model_source(project, tiny(family)), [], FusedLinear.matmul
    model, (image,) = source.load().eval(), example(project.root, 0).images
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("bias" in name or "fc" in name)
    packed = source.packed(model)
    monkeypatch.setattr(backend, "FUSED_PASS_DTYPES", (torch.float32,))
    monkeypatch.setattr(FusedLinear, "matmul", lambda *given: calls.append(1) or forward(*given))
    ours = packed._features_of([image])[image]
    assert calls
    calls.clear()
    with torch.no_grad():
        torch.testing.assert_close(ours, packed._encode(image), rtol=1e-4, atol=1e-4)
    assert not calls


def test_the_benchmark_counts_a_reordered_weight_and_its_adapter():
    adapter = lora.Adapter(torch.ones(4, 2), torch.ones(2, 10))
    with torch.no_grad(), operation_counter() as counter:
        FusedLinear((torch.nn.Linear(4, 10),), torch.float32)(torch.ones(6, 4), adapter)
    assert counter.get_total_flops() == 2 * 6 * (4 * 10 + 4 * 2 + 2 * 10)


@pytest.mark.parametrize("temperature", [1, 0.05])
def test_log_probabilities_in_the_cache_equal_the_log_softmax(monkeypatch, temperature):
    monkeypatch.setattr(softmax, "CACHED_LOGITS", 100)
    torch.manual_seed(0)
    logits, tokens, weights = (5 * torch.randn(7, 30)).requires_grad_(), torch.randint(30, (7,)), torch.randn(7)
    ours = softmax.token_log_probs(logits, tokens, temperature)
    plain = (logits / temperature).log_softmax(-1)[range(7), tokens]
    torch.testing.assert_close(*([each, torch.autograd.grad(each, logits, weights)] for each in (ours, plain)))


@pytest.mark.parametrize(("precision", "merged"), [("float32", [False, True, False]), ("bfloat16", [False] * 3)])
def test_only_long_decoding_in_float32_merges_an_adapter(project, tiny, monkeypatch, precision, merged):
    source, copies = model_source(project, tiny("qwen2"), precision=precision), []
    engine = PackedDecoder(source.packed(trainable_model(source, "base", Tuning(rank=2), 0)))
    request = Request(
        source.prompter.prompt(example(project.root, 0, images=0), think_prompt), 0, source.prompter.target("a")
    )

    def recorded(group, dtype, merged=None):
        copies.append(merged is not None)
        return FusedLinear(group, dtype, merged)

    def merges(max_tokens):
        copies.clear()
        engine.generate([request], max_tokens, 0)
        return any(copies)

    monkeypatch.setattr(backend, "FusedLinear", recorded)
    assert [merges(backend.MERGING_STEPS + change) for change in (-1, 0, -1)] == merged
