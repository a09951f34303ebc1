import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import SKIP, example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.bench.stopwatch import operation_counter
from ton_pipeline.models.feature_cache import FeatureCache
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed import attention, head
from ton_pipeline.packed.backends.cpu import adapters, lean_layers, linear, llama_layer, projection
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model


@pytest.fixture
def source(project, tiny):
    return model_source(project, tiny("qwen2_5_vl"))


def test_shared_prefixes_are_packed_once(project, source):
    first, second, other = (
        source.prompter.prompt(each, think_prompt)
        for each in (example(project.root, 0, "A?"), example(project.root, 0, "B?"), example(project.root, 1, "A?"))
    )
    packed = source.packed(source.load())
    assert len(packed.pack([(first, (1, 2, 3)), (first, (1, 2, 3)), (first, (1, 2, 4))]).ids_T) == len(first.ids) + 4
    assert packed.pack([(first, ()), (second, ())]).images == list(first.images)
    assert len(packed.pack([(first, ()), (other, ())]).images) == 2


def test_attention_work_grows_with_the_group_and_not_its_square(project, source):
    prompt, packed = source.prompter.prompt(example(project.root, 0), think_prompt), source.packed(source.load())

    def pairs(size):
        layout = packed.pack([(prompt, (sample,) * 32) for sample in range(size)]).layout.blocks()
        return sum(queries * keys for queries, keys in zip(layout._queries, layout._key_counts, strict=True))

    assert pairs(128) <= 4.4 * pairs(32)


def test_the_tower_runs_once_for_an_image_across_stages(project, source):
    rows = [(source.prompter.prompt(example(project.root, 0), think_prompt), source.prompter.target(SKIP))]
    calls, results = [], []
    for _ in range(2):
        model = source.load()
        model.model.visual.register_forward_hook(lambda *_: calls.append(1))
        results.append(source.packed(model).log_probs(model, rows)[0])
    assert len(calls) == 1
    assert torch.equal(*results)


def test_the_feature_cache_drops_its_oldest_entries_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("TON_FEATURE_CACHE_GB", "0.00002")
    cache = FeatureCache(tmp_path, "tower")
    for index in range(20):
        cache.get(tmp_path / f"{index}.png", lambda _: torch.zeros(1, 10, 100))
    kept = list(tmp_path.glob("tower/*"))
    assert 10_000 < sum(file.stat().st_size for file in kept) <= 20_000
    assert "0" not in {file.stem for file in kept}


def test_bfloat16_stays_close_to_float32(project, tiny, source):
    rows = [(source.prompter.prompt(example(project.root, 0), think_prompt), source.prompter.target(t)) for t in "ab"]
    model = source.load()
    exact = torch.cat(source.packed(model, train_vision=True).log_probs(model, rows))
    with torch.autocast("cpu", torch.bfloat16):
        model = source.load()
        rough = torch.cat(source.packed(model, train_vision=True).log_probs(model, rows))
    assert not torch.equal(rough, exact)
    assert torch.allclose(rough, exact, atol=0.1)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_by_products_equals_the_fused_kernel(monkeypatch, masked):
    monkeypatch.setattr(attention, "SCORES", 150)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(2, *shape, 8, generator=generator) for shape in ((6, 5), (3, 7), (3, 7)))
    mask = torch.ones(5, 7, dtype=torch.bool).tril(2) if masked else None
    fused = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    assert torch.allclose(attention._by_products(query, key, value, mask, 0.3), fused, atol=1e-5)


def test_a_long_branch_attends_as_under_its_mask(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, *shape, 8, generator=generator) for shape in ((6, 9), (3, 12), (3, 12)))
    masks = None, torch.ones(9, 12, dtype=torch.bool).tril(3)
    for block_tokens in (2, 256):
        monkeypatch.setattr(attention, "BLOCK_TOKENS", block_tokens)
        with FlopCounterMode(display=False):  # as the benchmark runs it
            torch.testing.assert_close(*(attention._attend(query, key, value, mask, 0.3) for mask in masks))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_on_onednn_equals_torchs_own(frozen):
    torch.manual_seed(0)
    plain, inputs, results = torch.nn.Linear(128, 192).requires_grad_(not frozen), torch.randn(2, 50, 256), []
    linear.use_onednn(fast := copy.deepcopy(plain))
    for layer in (plain, fast):
        output = layer((own := inputs.clone().requires_grad_())[..., ::2])
        (output.sum() + output[0].square().sum()).backward()
        results.append([output, own.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2"])
def test_a_layer_in_four_products_equals_transformers_own(project, tiny, monkeypatch, family, checkpointing):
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
        monkeypatch.setattr(lean_layers, "IN_PASSES", precisions)
        log_probs = torch.cat(packed.log_probs(model, rows))
        gradients = torch.autograd.grad(log_probs.sum(), trained)
        with torch.no_grad(), model.disable_adapter():
            results.append([log_probs, gradients, packed.log_probs(model, rows)])
        assert bool(calls) == bool(precisions)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["smolvlm", "smolvlm2", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_a_frozen_tower_equals_transformers_own_and_is_left_as_it_was(project, tiny, monkeypatch, family):
    source, calls, forward = model_source(project, tiny(family)), [], projection.Projection.forward
    model, (image,) = source.load().eval(), example(project.root, 0).images
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("bias" in name or "fc" in name)
    packed = source.packed(model)
    monkeypatch.setattr(lean_layers, "IN_PASSES", (torch.float32,))
    monkeypatch.setattr(projection.Projection, "forward", lambda *given: calls.append(1) or forward(*given))
    ours = packed._features_of([image])[image]
    assert calls
    calls.clear()
    with torch.no_grad():
        torch.testing.assert_close(ours, packed._encode(image), rtol=1e-4, atol=1e-4)
    assert not calls


def test_the_benchmark_counts_a_rearranged_weight_and_its_adapter():
    adapter = adapters.Adapter(torch.ones(4, 2), torch.ones(2, 10))
    with torch.no_grad(), operation_counter() as counter:
        projection.Projection([torch.nn.Linear(4, 10)], torch.float32)(torch.ones(6, 4), adapter)
    assert counter.get_total_flops() == 2 * 6 * (4 * 10 + 4 * 2 + 2 * 10)


def test_the_benchmark_can_count_the_operations_of_a_chunked_frozen_head(monkeypatch):
    monkeypatch.setattr(head, "LOGITS", 20)
    frozen, hidden = torch.nn.Linear(4, 10, bias=False).requires_grad_(False), torch.randn(6, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        head.log_probs(frozen, hidden, torch.arange(6), torch.arange(6), 1).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 6 * 4 * 10)  # once forward and once backward


@pytest.mark.parametrize("temperature", [1, 0.05])
def test_log_probabilities_in_the_cache_equal_the_log_softmax(monkeypatch, temperature):
    monkeypatch.setattr(head, "CACHED_LOGITS", 100)
    torch.manual_seed(0)
    logits, tokens, weights = (5 * torch.randn(7, 30)).requires_grad_(), torch.randint(30, (7,)), torch.randn(7)
    ours = head._InCache.apply(logits, tokens, temperature)
    plain = (logits / temperature).log_softmax(-1)[range(7), tokens]
    torch.testing.assert_close(*([each, torch.autograd.grad(each, logits, weights)] for each in (ours, plain)))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2"])
def test_a_lean_pass_in_bfloat16_is_as_near_to_float32_as_a_plain_one(project, tiny, family):
    source = model_source(project, tiny(family))
    model = trainable_model(source, "base", Tuning(rank=2), 0).train()
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("lora" in name or "bias" in name or "norm" in name)
        weight.data = weight.data.bfloat16().float()
    prompt = source.prompter.prompt(example(project.root, 0, images=int(source.prompter.sees)), think_prompt)
    rows = [(prompt, source.prompter.target(text * 4)) for text in ("One, two, three. ", "Four or five? ")]

    def scored(runner):
        log_probs = torch.cat(runner.log_probs(model, rows))
        gradients = torch.autograd.grad(log_probs.sum(), [each for each in model.parameters() if each.requires_grad])
        return log_probs.detach(), torch.cat([each.flatten() for each in gradients])

    exact = scored(PlainModel(model, source.prompter))
    for name, weight in model.named_parameters():
        weight.data = weight.data if "lora" in name else weight.data.bfloat16()
    with torch.autocast("cpu"):
        plain, ours = scored(PlainModel(model, source.prompter)), scored(source.packed(model))
    for right, theirs, mine in zip(exact, plain, ours, strict=True):
        assert (mine - right).norm() < 1.3 * (theirs - right).norm()


def test_an_adapter_far_below_bfloat16s_precision_survives_its_merging():
    torch.manual_seed(0)
    weight, down, up = torch.randn(512, 512).bfloat16(), torch.randn(512, 1), 1e-4 * torch.randn(1, 512)
    change = (down @ up).T

    def kept(merged):
        return float(((merged.float() - weight.float()) * change).sum() / change.square().sum())

    assert kept((weight + change).bfloat16()) < 0.3
    assert kept(adapters.merge(weight, adapters.Adapter(down, up))) == pytest.approx(1, abs=0.05)
    assert torch.equal(adapters.merge(weight, adapters.Adapter(down, 0 * up)), weight)
