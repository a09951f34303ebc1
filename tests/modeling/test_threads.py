import threading

import pytest
import torch

from ton_pipeline.modeling.threads import side_by_side


@pytest.mark.parametrize("autocast", [False, True])
def test_passes_side_by_side_equal_those_in_turn(autocast):
    layer, inputs, before, seen = torch.nn.Linear(64, 64), torch.randn(4, 8, 64), torch.get_num_threads(), set()
    both_run = threading.Barrier(2, timeout=60)

    def compute(rows):
        both_run.wait()
        seen.add(torch.get_num_threads())
        return layer(rows)

    torch.set_num_threads(2)
    try:
        with torch.autocast("cpu", torch.bfloat16, autocast):
            ours, plain = side_by_side(compute, list(inputs)), [layer(rows) for rows in inputs]
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(ours, plain)
    assert not any(each.requires_grad for each in ours)
