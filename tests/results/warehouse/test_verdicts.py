import numpy as np
import pytest

from ton_pipeline.results.warehouse import verdicts as module


def verdict(own, baseline, margin=0.05):
    """Each has a row of questions for each image."""
    hits, asked = np.array([own, baseline], float).sum(-1), np.full(len(own), len(own[0]))
    return next(module.verdicts(hits, asked, margin, [(0, 1)]))


def simulate(rng, images, questions, wins, losses):
    """The image decides whether the two disagree, and then most of its questions follow."""
    image = rng.choice([1, -1, 0], (images, 1), p=[wins, losses, 1 - wins - losses])
    signs = image * (rng.random((images, questions)) < 0.8)
    return signs > 0, signs < 0


@pytest.mark.parametrize(
    ("images", "questions", "wins", "losses"),
    [
        (60, 8, 0.1, 0.2),
        pytest.param(150, 2, 0.15, 0.1, marks=pytest.mark.slow),
        pytest.param(40, 1, 0.0, 0.06, marks=pytest.mark.slow),
        pytest.param(300, 1, 0.05, 0.1, marks=pytest.mark.slow),
    ],
)
def test_the_interval_covers_the_true_difference_95_times_in_100(monkeypatch, images, questions, wins, losses):
    monkeypatch.setattr(module, "RESAMPLES", 400)
    rng, truth = np.random.default_rng(0), 0.8 * (wins - losses)
    results = [verdict(*simulate(rng, images, questions, wins, losses)) for _ in range(400)]
    coverage = np.mean([result["difference_low"] <= truth <= result["difference_high"] for result in results])
    print(coverage)
    assert 0.928 <= coverage <= (1 if images < 50 else 0.985)  # two standard errors below, and no idle width above


def test_agreement_passes_only_on_enough_images():
    few = verdict([[1]] * 20, [[1]] * 20)
    assert few["verdict"] == "inconclusive"
    assert verdict([[1]] * few["n_needed"], [[1]] * few["n_needed"])["verdict"] == "pass"


def test_a_clear_loss_fails():
    result = verdict([[0]] * 30 + [[1]] * 70, [[1]] * 100)
    assert (result["verdict"], result["n_needed"]) == ("fail", None)
    assert result["difference"] == pytest.approx(-0.3)


def test_the_examples_needed_are_those_of_the_textbook():
    """A margin of 2 points, with 10% disagreement, takes 1,960 independent rows for a power of 80%."""
    own, baseline = [[1]] * 25 + [[0]] * 475, [[0]] * 25 + [[1]] * 25 + [[0]] * 450
    assert verdict(own, baseline, 0.02)["n_needed"] == pytest.approx(1960, rel=0.2)
