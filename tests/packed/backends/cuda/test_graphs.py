"""A CUDA graph that fails gives way to plain steps."""

import pytest
import torch

from ton_pipeline.packed.backends.cuda.graphs import Replay

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


def five_steps(step, state):
    replay = Replay()
    return replay, [float(replay(step, "key", [torch.full((1,), n, device="cuda")], [state])) for n in range(1, 6)]


def test_a_step_is_replayed_and_the_check_leaves_its_state_alone(recwarn):
    total = torch.zeros(1, device="cuda")
    replay, found = five_steps(lambda n: total.add_(n).clone(), total)
    assert (found, replay.replays, len(recwarn)) == ([1, 3, 6, 10, 15], 4, 0)


def test_a_step_that_cannot_be_recorded_runs_plainly_and_says_so_once():
    total = torch.zeros(1, device="cuda")
    with pytest.warns(UserWarning, match="cannot be recorded") as warned:
        _, found = five_steps(lambda n: total.add_(n.item()).clone(), total)
    assert (found, sum("slower way" in str(each.message) for each in warned)) == ([1, 3, 6, 10, 15], 1)
    assert torch.rand(9, device="cuda").std() > 0
    assert five_steps(lambda n: n + total, total)[1] == [16, 17, 18, 19, 20]


def test_a_recording_that_gives_other_results_is_dropped():
    total, calls = torch.zeros(1, device="cuda"), []
    with pytest.warns(UserWarning, match="other results"):
        replay, found = five_steps(lambda n: calls.append(0) or n * (9.0 if len(calls) == 2 else 1.0), total)
    assert (found, replay.replays) == ([1, 2, 3, 4, 5], 1)
