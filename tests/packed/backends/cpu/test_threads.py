import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import SKIP, example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.bench.stopwatch import operation_counter
from ton_pipeline.models import token_rows
from ton_pipeline.packed import packing
from ton_pipeline.packed.backends.cpu import backend, dividing
from ton_pipeline.packed.backends.cpu.dividing import divide
from ton_pipeline.packed.backends.cpu.threads import in_parallel
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("autocast", [False, True])
def test_passes_in_parallel_equal_those_in_turn(two_threads, autocast):
    layer, inputs, seen = torch.nn.Linear(64, 64), torch.randn(4, 8, 64), set()
    both_run = threading.Barrier(2, timeout=60)

    def compute(rows):
        both_run.wait()
        seen.add(torch.get_num_threads())
        return layer(rows)

    with torch.autocast("cpu", torch.bfloat16, autocast):
        ours, plain = in_parallel(compute, list(inputs)), [layer(rows) for rows in inputs]
    assert (seen, torch.get_num_threads()) == ({1}, 2)
    torch.testing.assert_close(ours, plain)
    assert not any(each.requires_grad for each in ours)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_images_encoded_in_parallel_give_the_same_log_probabilities(two_threads, project, tiny, family):
    source = model_source(project, tiny(family))
    examples = [example(project.root, n, size=(64 + 32 * n, 64)) for n in range(3)]
    rows = [(source.prompter.prompt(each, think_prompt), source.prompter.target(SKIP)) for each in examples]
    packed = source.prompter.packed(model := source.load())
    in_turn = packed.log_probs(model, rows)  # a tower with gradients stays in this thread
    with torch.no_grad():
        torch.testing.assert_close(packed.log_probs(model, rows), in_turn)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2"])
def test_a_divided_pass_equals_the_whole(two_threads, project, tiny, monkeypatch, family, checkpointing):
    source, results, divided = model_source(project, tiny(family)), [], []
    model = trainable_model(source, "base", Tuning(rank=2), 0).train()
    token_rows.train(model.get_base_model(), list(source.prompter.target("One")))
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("lora" in name)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    asked = [example(project.root, n, f"{n}?", images=int(source.prompter.sees)) for n in range(2)]
    prompts = [source.prompter.prompt(each, think_prompt) for each in asked]
    rows = [(p, source.prompter.target(text * 20)) for text in ("Two. ", "One. ", "Two. ", "Six. ") for p in prompts]
    packed, trained = source.packed(model), [weight for weight in model.parameters() if weight.requires_grad]
    monkeypatch.setattr(backend, "FUSED_PASS_DTYPES", (torch.float32,))
    monkeypatch.setattr(dividing, "divide", lambda *given: divided.append(divide(*given)) or divided[-1])
    for fewest in (10**6, 1):
        monkeypatch.setattr(dividing, "FEWEST_TOKENS", fewest)
        log_probs = packed.log_probs(model, rows, 0.8)
        loss = sum(n * row.mean() for n, row in enumerate(log_probs))
        with torch.no_grad(), model.disable_adapter():
            reference = packed.log_probs(model, rows)
        results.append([log_probs, torch.autograd.grad(loss, trained), reference])
    assert list(map(len, divided)) == [1, 1, 2, 2]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def packed_text(rows):
    return packing.pack_rows(rows, lambda prompt: torch.arange(len(prompt.ids))[None], -9, torch.device("cpu"))


PROMPTS = [Prompt("", "", (), (7, n, 7), (), (1, 1)) for n in range(3)]
ROWS = st.tuples(st.sampled_from(PROMPTS), st.lists(st.integers(0, 2), max_size=12).map(tuple))


@given(st.lists(ROWS, min_size=1, max_size=16), st.integers(1, 4))
def test_each_row_is_in_one_part_and_no_part_is_much_above_its_share(rows, count):
    whole = packed_text(rows)
    parts = divide(whole, count)
    assert sorted(row for part in parts for row in part) == list(range(len(rows)))
    assert len(parts) in (1, count)
    sizes = [len(packed_text([rows[row] for row in part]).ids_T) for part in parts]
    assert max(sizes) <= dividing.UNEVEN * len(whole.ids_T) / len(parts)


def test_a_pack_with_one_long_thought_stays_whole():
    skips, thoughts = [(p, (1,)) for p in PROMPTS], [(p, (2,) * 100) for p in PROMPTS]
    assert len(divide(packed_text(skips + thoughts[:1]), 2)) == 1
    assert len(divide(packed_text(skips + thoughts[:2]), 2)) == 2


def test_the_benchmark_counts_the_operations_of_every_pass(two_threads):
    with operation_counter() as counter:
        in_parallel(lambda rows: rows @ torch.ones(4, 5), list(torch.ones(2, 3, 4)))
    assert counter.get_total_flops() == 2 * (2 * 3 * 4 * 5)


def test_a_pass_that_fails_raises_in_the_caller(two_threads):
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda n: torch.tensor(1 / n), [1, 0, 2])
    assert in_parallel(torch.tensor, [1, 2]) == [1, 2]
