import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import SKIP, example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.models.feature_cache import FeatureCache
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed import head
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


def test_the_benchmark_can_count_the_operations_of_a_chunked_frozen_head(monkeypatch):
    monkeypatch.setattr(head, "LOGITS", 20)
    frozen, hidden = torch.nn.Linear(4, 10, bias=False).requires_grad_(False), torch.randn(6, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        head.log_probs(frozen, hidden, torch.arange(6), torch.arange(6), 1).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 6 * 4 * 10)  # once forward and once backward


@pytest.mark.parametrize("family", ["smolvlm", "qwen2"])
def test_a_pass_in_bfloat16_is_as_near_to_float32_as_a_plain_one(project, tiny, family):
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
