import gc
import json
import shutil
import weakref
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.helpers import example, model_source
from tests.tiny_models import FAMILIES
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed import decoding, kv_cache, sampling
from ton_pipeline.packed.backends.cuda import kv_cache as fixed_cache
from ton_pipeline.packed.sequences import Branching, Cutoff, Request
from ton_pipeline.stages.keys import Evaluate
from ton_pipeline.stages.predictions import PredictionsParams
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model


def prompts(source, folder):
    examples = [
        example(folder, 0),
        example(folder, 0, "How many of them are red?"),
        example(folder, 1, size=(112, 56)),
        example(folder, 2, "Which?", size=(56, 112), images=2),
    ]
    return [source.prompter.prompt(each, think_prompt) for each in examples]


def with_generation_config(folder, copy, **fields):
    file = shutil.copytree(folder, copy) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return copy


@pytest.mark.parametrize("family", FAMILIES)
def test_equals_transformers_generate_in_every_mode(project, tiny, family, each_backend, monkeypatch):
    monkeypatch.setattr(fixed_cache, "FEWEST_ROWS", 2)
    monkeypatch.setattr(kv_cache, "FIRST_COLUMNS", 4)  # so that the cache must grow
    source = model_source(project, tiny(family))
    forcing = source.prompter.forcing
    short = source.prompter.target("3")  # ends early, so that rows move
    modes = [(short, ()), ((), ()), (forcing.opening, forcing.blank), (forcing.skip, ())]
    requests = [Request(prompt, 0, *mode) for prompt in prompts(source, project.root) for mode in modes]
    engine = local_engine(source)
    ours = engine.generate(requests, 32, 0)
    plain = GenerateEngine(source.load(), source.prompter).generate(requests, 32, 0)
    assert len({generation.ids for generation in plain}) > 8
    assert [(g.ids, g.truncated) for g in ours] == [(g.ids, g.truncated) for g in plain]
    for mine, theirs in zip(ours, plain, strict=True):
        assert mine.forced_log_probs == pytest.approx(theirs.forced_log_probs, abs=1e-4)


@pytest.mark.parametrize("max_tokens", [32, 999])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_an_adapter_is_followed_as_it_trains(project, tiny, each_backend, family, max_tokens):
    source = model_source(project, tiny(family))
    model = trainable_model(source, "base", Tuning(rank=2), 0)
    packed, prompt = source.packed(model), source.prompter.prompt(example(project.root, 0, images=0), think_prompt)
    engine, ids = decoding.PackedDecoder(packed), source.prompter.target("One, two.")
    for _ in range(2):
        for name, weight in model.named_parameters():
            weight.data += 0.1 * torch.randn_like(weight) * ("lora" in name)
        (decoded,) = engine.generate([Request(prompt, forced=ids)], max_tokens, 0)
        assert decoded.forced_log_probs == pytest.approx(packed.log_probs(model, [(prompt, ids)])[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2"])
def test_decoding_in_bfloat16_is_as_near_to_float32_as_a_plain_pass(project, tiny, each_backend, family):
    source = model_source(project, tiny(family))
    model, ids = trainable_model(source, "base", Tuning(rank=2), 0), source.prompter.target("One, two, three. " * 4)
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("lora" in name or "bias" in name or "norm" in name)
        weight.data = weight.data.bfloat16().float()
    head = model.get_output_embeddings()  # an engine leaves the image token out, so the plain pass must too
    is_image = torch.arange(head.out_features) == source.prompter.image_id
    head.bias = torch.nn.Parameter(-128.0 * is_image, requires_grad=False)
    prompt = source.prompter.prompt(example(project.root, 0, images=int(source.prompter.sees)), think_prompt)
    with torch.no_grad():
        (exact,) = PlainModel(model, source.prompter).log_probs(model, [(prompt, ids)])
        for name, weight in model.named_parameters():
            weight.data = weight.data if "lora" in name else weight.data.bfloat16()
        with torch.autocast("cpu"):
            (plain,) = PlainModel(model, source.prompter).log_probs(model, [(prompt, ids)])
            engine = decoding.PackedDecoder(source.packed(model))
            (ours,) = engine.generate([Request(prompt, forced=ids)], 99, 0)
    assert (torch.tensor(ours.forced_log_probs) - exact).abs().mean() < 1.2 * (plain - exact).abs().mean()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_decoding_with_an_adapter_changes_no_weight_and_no_later_result(project, tiny, each_backend, precision):
    source = model_source(project, tiny("smolvlm"), precision=precision)
    model = trainable_model(source, "base", Tuning(), 0)
    for weight in model.parameters():
        weight.data += 0.01 * weight.requires_grad
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    engine, prompt = decoding.PackedDecoder(source.packed(model)), prompts(source, project.root)[0]
    short, long = (Request(prompt, forced=source.prompter.target(text)) for text in ("a", "One, two. " * 7))
    first = engine.generate([long], 999, 0)
    for _ in range(10):
        engine.generate([short], 999, 0)
    assert engine.generate([long], 999, 0) == first
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_completions_do_not_depend_on_the_batch(project, tiny, family, temperature):
    source = model_source(project, tiny(family))
    engine = local_engine(source)
    requests = [Request(prompt, seed) for prompt in prompts(source, project.root) for seed in range(2)]
    alone = [engine.generate([request], 12, temperature)[0] for request in requests]
    assert engine.generate(requests, 12, temperature) == alone


def test_samples_follow_the_models_distribution_and_never_an_image_token(project, tiny):
    source = model_source(project, tiny("qwen2_5_vl"))
    engine, prompt, image = local_engine(source), prompts(source, project.root)[0], source.prompter.image_id
    head = engine.model.model.lm_head
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features).index_fill(0, torch.tensor([image, 7]), 3))
    tokens = [token for token in range(head.out_features) if token != image]
    with torch.no_grad():
        expected = torch.cat(engine.model.log_probs(engine.model.model, [(prompt, (t,)) for t in tokens], 0.7)).softmax(
            0
        )
    counts = Counter(g.ids[0] for g in engine.generate([Request(prompt, seed) for seed in range(4000)], 1, 0.7))
    assert image not in counts
    assert expected.max() > 0.1
    assert torch.tensor([counts[token] / 4000 for token in tokens]) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_a_models_own_generation_config_changes_nothing(project, tiny, family):
    fields = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "do_sample": True, "top_k": 1, "temperature": 1e-6}
    results = []
    for folder in (tiny(family), with_generation_config(tiny(family), project.root / "copy", **fields)):
        source = model_source(project, folder)
        engine, prompt = local_engine(source), prompts(source, project.root)[0]
        sampled = engine.generate([Request(prompt, seed) for seed in range(8)], 8, 1.0)
        assert len({generation.ids for generation in sampled}) == 8
        results.append((engine.generate([Request(prompt)], 64, 0), sampled))
    assert results[0] == results[1]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=20))
def test_arranged_rows_never_overwrite_a_row_that_is_read(parents):
    order = kv_cache.arrange(parents)
    arranged = [parents[child] for child in order]
    assert sorted(order) == list(range(len(parents)))
    assert not {row for row, parent in enumerate(arranged) if row != parent} & set(arranged)


def test_smolvlm_below_its_full_image_size_is_kept_from_vllm(project, tiny):
    source, events = model_source(project, tiny("smolvlm")), []
    source.prompter.config.vision_config.image_size = 512
    source.params = PredictionsParams(**dict(source.params) | {"prompt": {}}, evaluate=Evaluate(engine="vllm"))
    source.warn = events.append
    assert source.engine == "transformers"
    assert "full size only" in events[0]


def test_a_batch_is_split_to_fit_the_free_memory(project, tiny, monkeypatch):
    source = model_source(project, tiny("qwen2_5_vl"))
    asked, sizes = prompts(source, project.root), []
    requests = [Request(prompt, seed) for seed in range(2) for prompt in asked]
    engine, start = local_engine(source), kv_cache.KvCache.__init__
    whole = engine.generate(requests, 12, 1)
    row = 2 * 2 * 16 * 4 * (max(len(prompt.ids) for prompt in asked) + 12)  # sides, layers, key width, bytes, tokens
    monkeypatch.setattr(engine.model.backend, "free_bytes", lambda: 5 * row / decoding.CACHE_SHARE)
    monkeypatch.setattr(kv_cache.KvCache, "__init__", lambda *given: sizes.append(given[-1]) or start(*given))
    assert engine.generate(requests, 12, 1) == whole
    assert sizes == [4, 4]


@pytest.mark.parametrize("cutoff", [Cutoff(5), Cutoff(top_p=0.9), Cutoff(min_p=0.1), Cutoff(20, 0.8, 0.2), Cutoff(999)])
@pytest.mark.parametrize("sorted_tokens", [5, 150])
def test_a_cutoff_keeps_the_tokens_that_transformers_keeps(cutoff, sorted_tokens, monkeypatch):
    monkeypatch.setattr(sampling, "SORTED_TOKENS", sorted_tokens)
    logits = theirs = 2 * torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    for warper in TopKLogitsWarper(cutoff.top_k or 200), TopPLogitsWarper(cutoff.top_p), MinPLogitsWarper(cutoff.min_p):
        theirs = warper(None, theirs)
    ours = sampling.probabilities(logits, cutoff)
    torch.testing.assert_close(ours / ours.sum(-1, keepdim=True), theirs.softmax(-1))


def test_each_request_is_sampled_within_its_own_cutoff(project, tiny):
    source = model_source(project, tiny("qwen2"))
    engine, prompt = local_engine(source), source.prompter.prompt(example(project.root, 0, images=0), think_prompt)
    (greedy,) = engine.generate([Request(prompt)], 12, 0)
    narrow, free = engine.generate([Request(prompt, 1, cutoff=Cutoff(top_k=1)), Request(prompt, 1)], 12, 1)
    assert narrow == greedy != free


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma3"])
def test_a_branch_is_what_a_request_of_its_own_would_give(project, tiny, family, each_backend, monkeypatch):
    monkeypatch.setattr(fixed_cache, "FEWEST_ROWS", 2)
    monkeypatch.setattr(kv_cache, "FIRST_COLUMNS", 4)
    source = model_source(project, tiny(family))
    engine, asked, cue = local_engine(source), prompts(source, project.root)[1:3], source.prompter.encode("So:")
    ends = frozenset({cue[0], *range(0, 256, 5)})
    branching = Branching(lambda ids: len(ids) % 2 == 0, cue, 4, ends)  # so often that the cache needs more rows
    found = engine.generate([Request(prompt, 3, branching=branching) for prompt in asked], 9, 1)
    assert [each.ids for each in found] == [each.ids for each in engine.generate([Request(p, 3) for p in asked], 9, 1)]
    for prompt, generation in zip(asked, found, strict=True):
        points = range(0, len(generation.ids), 2)
        alone = engine.generate([Request(prompt, forced=generation.ids[:at] + cue) for at in points], 12 + len(cue), 0)
        right = [each.ids[at + len(cue) :][:4] for at, each in zip(points, alone, strict=True)]
        right = [ids[: next((n + 1 for n, token in enumerate(ids) if token in ends), 4)] for ids in right]
        assert list(generation.branches) == list(zip(points, right, strict=True))


def test_a_model_that_is_no_longer_used_is_freed_before_the_next_is_loaded(project, tiny):
    """A stage may open several engines in turn, and memory may hold only one."""
    source = model_source(project, tiny("qwen2"))
    gc.disable()
    try:
        weight = weakref.ref(local_engine(source).model.model.lm_head.weight)
        source.load()
        assert weight() is None
    finally:
        gc.enable()
