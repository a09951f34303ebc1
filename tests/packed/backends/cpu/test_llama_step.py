"""The C code of a decoding step against torch's operations. test_decoding.py checks whole completions."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.packed import decoding
from ton_pipeline.packed.backends.cpu import compiling, llama_step
from ton_pipeline.packed.backends.cpu.llama_ops import rotated_heads
from ton_pipeline.packed.sequences import Request

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def function(name, dtype):
    sizes = {"HIDDEN": 21, "INTERMEDIATE": 101, "KEY_HEADS": 2, "GROUP": 3, "DEPTH": 10}  # no vector's multiple
    types = dict.fromkeys(("Cached", "Value"), llama_step.TYPES[dtype])
    return compiling.compiled(Path(llama_step.__file__).with_suffix(".c"), **sizes, **types).function(name)


@DTYPES
def test_the_gate_holds_for_values_of_any_size(dtype):
    gates = torch.linspace(-1, 1, 101) * torch.tensor([[1], [20], [100], [1e6]])
    both, gated = torch.cat([gates, torch.full_like(gates, 1.5)], dim=1).to(dtype), torch.empty(4, 101, dtype=dtype)
    function("swiglu", dtype)(both, gated, 4)
    torch.testing.assert_close(gated, (silu(both[:, :101].float()) * 1.5).to(dtype))


@DTYPES
def test_the_norm_follows_the_sum(dtype):
    torch.manual_seed(0)
    scale = torch.tensor([[0], [1e-3], [1e4]])
    hidden, change, weight = scale * torch.randn(3, 21), (scale * torch.randn(3, 21)).to(dtype), torch.randn(21)
    total, normed = hidden + change, torch.empty_like(change)
    function("add_and_norm", dtype)(hidden, change, weight, normed, 3, 1e-5)
    torch.testing.assert_close([hidden, normed], [total, torch.rms_norm(total, [21], weight, 1e-5).to(dtype)])


@DTYPES
@pytest.mark.parametrize("width", [1, 4])
def test_attention_sees_only_visible_and_earlier_columns(dtype, width):
    torch.manual_seed(0)
    rows, columns, room = 3, 37, 40
    heads, store = (3 * torch.randn(rows * width, 10, 10)).to(dtype), torch.randn(2, rows, 2, room, 10).to(dtype)
    angles, visible = torch.randn(1, rows * width, 5).repeat(1, 1, 2), torch.rand(rows, columns) < 0.7
    visible[:, -width:], store[..., columns:, :] = True, torch.nan
    query, *new = (
        each[0].unflatten(1, (rows, width)).transpose(0, 1)
        for each in rotated_heads(heads.float(), 2, angles.cos(), angles.sin())
    )
    expected, attended = store.clone(), torch.empty(rows, width, 6, 10, dtype=dtype)
    expected[..., columns - width : columns, :] = torch.stack(new)

    function("attend", dtype)(
        heads, angles.cos(), angles.sin(), *store, visible, attended, rows, width, columns, room, 2
    )
    torch.testing.assert_close(store, expected, equal_nan=True)
    mask = visible[:, None, None] & torch.ones(width, columns, dtype=torch.bool).tril(columns - width)
    plain = scaled_dot_product_attention(query, *store[..., :columns, :].float(), mask, enable_gqa=True)
    torch.testing.assert_close(attended, plain.transpose(1, 2).to(dtype))


@pytest.mark.parametrize("command", [("no-such-compiler",), ("cc", "--no-such-option")])
def test_without_a_compiler_the_completions_are_the_same(project, tiny, monkeypatch, command):
    source, steps, step = model_source(project, tiny("smolvlm")), [], llama_step.LlamaStep.__call__
    monkeypatch.setattr(llama_step.LlamaStep, "__call__", lambda *given: steps.append(1) or step(*given))
    engine = decoding.PackedDecoder(source.packed(source.load()), drafting=True)
    requests = [Request(source.prompter.prompt(example(project.root, 0), think_prompt), seed) for seed in range(3)]
    with_one = engine.generate(requests, 20, 1)
    assert steps
    steps.clear()
    monkeypatch.setattr(compiling, "COMMAND", command)
    monkeypatch.setattr(llama_step, "compiled", compiling.compiled.__wrapped__)
    with pytest.warns(UserWarning, match="C compiler"):
        assert engine.generate(requests, 20, 1) == with_one
    assert not steps
