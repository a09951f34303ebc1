import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ton_pipeline.choice.objective import Budget, Labels, Price, balanced_batch
from ton_pipeline.modeling.losses import balanced_choice_loss

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(20, 200), st.integers(-5, 5)), min_size=1)


def labels(*rows):
    """Each row is the reward of a thought, that of a skip, and the thought's tokens. A skip has 10."""
    return Labels(*np.array([(*row[:3], 10) for row in rows], dtype=float).T)


def test_the_gain_pays_for_the_thought_and_for_its_extra_tokens():
    gain = labels((2, 1, 30), (2, 1, 110), (2, 2, 30)).gain(Price(thought=0.1, token=0.01))
    assert gain == pytest.approx([0.7, -0.1, -0.3])


def test_balancing_leaves_the_best_choice_where_it_was():
    """Two kinds of prompt. On the first, skipping gains 0.9 in all and thinking 0.3. On the second, 0.1 and 4.5."""
    gain, kind = np.array([-0.1] * 9 + [0.3] + [-0.1] + [0.9] * 5), torch.tensor([0] * 10 + [1] * 6)
    batch, tilt = balanced_batch(gain, 100_000, np.random.default_rng(0))
    assert (gain[batch] < 0).mean() == 0.5
    log_odds = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_odds], max_iter=50, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (
            value := balanced_choice_loss(log_odds[kind[batch]], torch.from_numpy(gain[batch] < 0), tilt).mean()
        ).backward()
        return value

    optimizer.step(loss)
    assert log_odds.exp().tolist() == pytest.approx([0.9 / 0.3, 0.1 / 4.5], rel=0.05)


@pytest.mark.parametrize(("gain", "drawn"), [([0, -1.0], [1] * 4), ([2.0, 0], [0] * 4), ([0.0, 0], [])])
def test_a_side_without_labels_is_left_out(gain, drawn):
    assert balanced_batch(np.array(gain), 4, np.random.default_rng(0)) == (drawn, 0)


@given(ROWS, st.integers(10, 200), st.integers(0, 100))
def test_a_budget_that_skipping_meets_is_met_and_a_larger_one_earns_no_less(rows, tokens, more):
    labelled, margin = labels(*rows), np.array([row[3] for row in rows], dtype=float)
    small, large = (margin > Budget(limit, Price()).threshold(labelled, margin) for limit in (tokens, tokens + more))
    assert labelled.tokens(small).mean() <= tokens
    assert labelled.utility(large, Price()) >= labelled.utility(small, Price())


def test_the_price_follows_the_spending_and_stays_above_the_users():
    budget = Budget(20, Price(0.1, 0.003))
    prices = [budget.next_price(Price(0.1, 0.004), spent) for spent in (5, 20, 22, 500)]
    assert [price.token for price in prices] == pytest.approx([0.003, 0.004, 0.00484, 0.008])
    assert {price.thought for price in prices} == {0.1}
