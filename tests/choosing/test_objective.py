import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ton_pipeline.choosing.objective import Outcomes, Price, cheapest_threshold, price_for
from ton_pipeline.choosing.probe import Probe

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(20, 200)), min_size=1)


def labels(*rows):
    """Each row is the reward of a thought, that of a skip, and the thought's tokens. A skip has 10, and 2 is right."""
    return Outcomes(*torch.tensor([(*row, 10, row[0] == 2, row[1] == 2) for row in rows], dtype=torch.float64).T)


def test_the_gain_pays_for_the_thought_and_for_its_extra_tokens():
    gain = labels((2, 1, 30), (2, 1, 110), (2, 2, 30)).gain(Price(thought=0.1, token=0.01))
    assert gain.tolist() == pytest.approx([0.7, -0.1, -0.3], abs=1e-5)


def test_the_probes_odds_are_the_ratio_of_the_gains():
    """Two kinds of prompt. On the first, skipping gains 0.9 in all and thinking 0.3. On the second, 0.1 and 4.5."""
    gain, kind = torch.tensor([-0.1] * 9 + [0.3, -0.1] + [0.9] * 5).double(), torch.tensor([0.0] * 10 + [1.0] * 6)
    scores = Probe.of(kind[None, :, None], torch.arange(16)).scores(gain, 1e-6)
    assert scores[[0, -1]].exp().tolist() == pytest.approx([0.9 / 0.3, 0.1 / 4.5], rel=0.01)


def test_cross_validation_trusts_features_only_where_they_tell():
    features = torch.randn(1, 200, 20, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(200, generator=torch.Generator().manual_seed(1)).double()
    probe = Probe.of(features, torch.arange(200))
    assert probe.best_strength(features[0, :, 0].double()) < 0.1 < 1 < probe.best_strength(noise)


@given(ROWS, st.integers(10, 200), st.integers(0, 100))
def test_a_budget_that_skipping_meets_is_met_and_a_larger_one_costs_no_more(rows, tokens, more):
    labelled, least = labels(*rows), Price(0.1, 0.001)
    small, large = (price_for(n, labelled, least, lambda at: labelled.gain(at) < 0) for n in (tokens, tokens + more))
    assert labelled.tokens(labelled.gain(small) < 0).mean() <= tokens
    assert small.token >= large.token >= least.token


@given(ROWS, st.sampled_from([0, 0.01, 0.3]), st.randoms())
def test_no_threshold_within_the_largest_loss_is_cheaper_than_the_one_chosen(rows, max_loss, rng):
    outcomes, scores = labels(*rows), torch.tensor([rng.randint(-3, 3) for _ in rows], dtype=torch.float64)

    def loss_and_tokens(threshold):
        skips = [score > threshold for score in scores]
        lost = sum((think == 2) - (skip == 2) for (think, skip, _), skipped in zip(rows, skips, strict=True) if skipped)
        return lost / len(rows), sum(10 if skipped else row[2] for row, skipped in zip(rows, skips, strict=True))

    loss, tokens = loss_and_tokens(cheapest_threshold(scores, outcomes, max_loss, torch.zeros(len(rows), dtype=bool)))
    assert loss <= max_loss
    assert tokens == min(spent for lost, spent in map(loss_and_tokens, range(-4, 4)) if lost <= max_loss)


def test_a_malformed_skip_is_a_loss_even_where_the_thought_is_wrong():
    outcomes, scores = labels(*[(1, 1, 50)] * 4), torch.tensor([3.0, 2.0, 1.0, 0.0])
    assert cheapest_threshold(scores, outcomes, 0.01, torch.tensor([False, False, True, False])) == 1.5
