import functools
import json
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from ton_pipeline.capacity.memory import Shape
from ton_pipeline.gpu_check import equality
from ton_pipeline.gpu_check.workload import FAMILY, REAL, TINY, Rollouts, random_model
from ton_pipeline.packed import kv_cache
from ton_pipeline.packed.backends.cuda import varlen
from ton_pipeline.packed.backends.cuda.backend import EmulatedCudaBackend

CPU = torch.device("cpu")


def required_by(*names):
    found, pending = set(), list(names)
    while pending:
        found.add(name := canonicalize_name(pending.pop()))
        needs = [Requirement(line) for line in metadata.requires(name) or []]
        pending += [
            n.name
            for n in needs
            if canonicalize_name(n.name) not in found and (not n.marker or n.marker.evaluate({"extra": ""}))
        ]
    return found


def test_it_passes_with_only_torch_and_transformers_importable():
    kept = required_by("torch", "transformers") - {"pydantic"} | {"ton-pipeline"}
    owners = metadata.packages_distributions()
    hidden = [module for module, names in owners.items() if not kept & set(map(canonicalize_name, names))]
    assert {"pydantic", "peft", "trl", "dagster", "PIL", "accelerate", "torchvision"} <= set(hidden)
    code = (
        f"import runpy, sys; sys.modules.update((name, None) for name in {hidden} if name not in sys.modules);"
        "from ton_pipeline.gpu_check import speed; speed.ROUNDS, speed.COMPLETIONS = 1, {'thoughts': 32};"
        "runpy.run_module('ton_pipeline.gpu_check', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code, "--device", "cpu", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    result = json.loads(done.stdout)
    assert [check["passed"] for check in result["checks"]] == [True] * 17
    assert [row["workload"] for row in result["speed"]] == ["thoughts", "decoding", "labelling"]
    assert result["speed"][0]["estimate_gb"] == pytest.approx(result["speed"][0]["peak_gb"], rel=0.15)
    assert result["speed"][0]["peak_gb"] < result["speed"][0]["plain_peak_gb"]


def top_left(query, key, value, lengths, scale):
    """The other alignment of a causal mask: a sequence's queries see only its first keys."""
    starts, counts = lengths.key_ends.tolist(), lengths.query_ends.diff().tolist()
    first = torch.cat([torch.arange(start, start + count) for start, count in zip(starts, counts, strict=False)])
    return RIGHT(query, key[first], value[first], varlen.Lengths.of(counts, counts, CPU), scale)


RIGHT = varlen.one_by_one


def test_a_misaligned_mask_and_a_wrong_cache_fail_in_both_precisions(monkeypatch):
    assert varlen.fault_of(RIGHT, CPU, torch.bfloat16, 16) is None
    assert "other results" in varlen.fault_of(top_left, CPU, torch.bfloat16, 16)
    monkeypatch.setattr(varlen, "one_by_one", top_left)
    advance = kv_cache.KvCache.advance
    monkeypatch.setattr(kv_cache.KvCache, "advance", lambda self, rows: advance(self, [0] * len(rows)))
    passed = {check.name: check.passed for check in equality.checks(TINY, CPU)}
    assert passed == {name: not re.search("GPU|decoding|labelling", name) for name in passed} != {}


def test_a_kernel_whose_gradient_is_wrong_for_a_vision_tower_alone_is_found_out():
    def kernel(query, key, value, lengths, scale):
        return RIGHT(query, key, value if lengths.causal else 2 * value - value.detach(), lengths, scale)

    assert "other results" in varlen.fault_of(kernel, CPU, torch.bfloat16, 16)


def test_the_check_of_a_kernel_can_run_inside_a_checkpointed_layer():
    check, ones = functools.cache(varlen.fault_of), torch.ones(3, requires_grad=True)
    layer = lambda inputs: check(RIGHT, CPU, torch.bfloat16, 16) or inputs.square()  # noqa: E731
    checkpoint(layer, ones, use_reentrant=False).sum().backward()
    assert ones.grad.tolist() == [2, 2, 2]


def test_a_layer_makes_one_attention_call_whatever_the_tree(monkeypatch):
    model, calls = random_model(TINY, CPU, torch.float32), []
    rollouts = Rollouts(TINY, model.config, 3, 40)
    packed = rollouts.packed(model, EmulatedCudaBackend)
    monkeypatch.setattr(varlen, "one_by_one", lambda *arguments: calls.append(arguments[3]) or RIGHT(*arguments))
    packed.log_probs(model, rollouts.rows)
    windows, whole, branches = 4, 1, 24
    sequences = [len(lengths.query_ends) - 1 for lengths in calls]
    assert sequences == [windows, whole] * 3 + [branches] * TINY.text["num_hidden_layers"]


@pytest.mark.parametrize("groups_heads", [True, False])
def test_torchs_operator_takes_our_arguments_forward_and_backward(monkeypatch, groups_heads):
    """Tensors without data run all of torch's code up to the kernel."""
    monkeypatch.setattr(varlen, "_GROUPS_HEADS", groups_heads)
    with FakeTensorMode():
        shapes = (12, 4, 16), (20, 2, 16), (20, 2, 16)
        inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        varlen.flash(*inputs, varlen.Lengths.of([9, 3], [9, 11], CPU), 0.25).sum().backward()
    assert tuple(each.grad.shape for each in inputs) == shapes


def test_the_real_shape_has_the_published_number_of_parameters():
    config = random_model(REAL, torch.device("meta"), torch.bfloat16).config
    assert Shape.of(config, FAMILY).parameters == 3_754_622_976
