import copy

import torch

from ton_pipeline.training.optimizer import KahanAdamW

START = (0.02 + 0.005 * torch.randn(500, generator=torch.Generator().manual_seed(0))).bfloat16()
OPTIONS = {"lr": 1e-6, "weight_decay": 0.1}


def train(weight, optimizer, steps):
    for step in steps:
        weight.grad = (1 + torch.randn(500, generator=torch.Generator().manual_seed(step))).bfloat16().to(weight.dtype)
        optimizer.step()
    return weight.detach().float()


def test_updates_far_below_a_weights_precision_add_up_as_in_float32():
    exact, plain, ours = (
        START.to(dtype).clone().requires_grad_() for dtype in (torch.float32, START.dtype, START.dtype)
    )
    wanted = train(exact, torch.optim.AdamW([exact], **OPTIONS), range(600))
    assert (wanted - START).abs().min() > 2e-4
    assert (train(plain, torch.optim.AdamW([plain], **OPTIONS), range(600)) == START).float().mean() > 0.99
    found = train(ours, optimizer := KahanAdamW([ours], **OPTIONS), range(600))
    assert (found + optimizer.state[ours]["error"] - wanted).abs().max() < 2e-5  # a weight's last bit is 1.2e-4
    assert (found == wanted.bfloat16()).float().mean() > 0.95


def test_it_goes_on_from_its_saved_state_to_the_bit():
    whole = START.clone().requires_grad_()
    train(whole, first := KahanAdamW([whole], **OPTIONS), range(5))
    resumed = whole.detach().clone().requires_grad_()
    (second := KahanAdamW([resumed])).load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(train(whole, first, range(5, 9)), train(resumed, second, range(5, 9)))
    assert all(torch.equal(value, second.state[resumed][name]) for name, value in first.state[whole].items())
