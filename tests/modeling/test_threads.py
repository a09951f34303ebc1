import threading

import pytest
import torch

from tests.helpers import SKIP, example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.modeling.threads import side_by_side


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("autocast", [False, True])
def test_passes_side_by_side_equal_those_in_turn(two_threads, autocast):
    layer, inputs, seen = torch.nn.Linear(64, 64), torch.randn(4, 8, 64), set()
    both_run = threading.Barrier(2, timeout=60)

    def compute(rows):
        both_run.wait()
        seen.add(torch.get_num_threads())
        return layer(rows)

    with torch.autocast("cpu", torch.bfloat16, autocast):
        ours, plain = side_by_side(compute, list(inputs)), [layer(rows) for rows in inputs]
    assert (seen, torch.get_num_threads()) == ({1}, 2)
    torch.testing.assert_close(ours, plain)
    assert not any(each.requires_grad for each in ours)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_images_encoded_side_by_side_give_the_same_log_probabilities(two_threads, project, tiny, family):
    source = model_source(project, tiny(family))
    examples = [example(project.root, n, size=(64 + 32 * n, 64)) for n in range(3)]
    rows = [(source.prompter.prompt(each, think_prompt), source.prompter.target(SKIP)) for each in examples]
    packed = source.prompter.packed(model := source.load())
    in_turn = packed.log_probs(model, rows)  # a tower with gradients stays in this thread
    with torch.no_grad():
        torch.testing.assert_close(packed.log_probs(model, rows), in_turn)
