from dataclasses import replace
from pathlib import Path

import pytest

from ton_pipeline.cli.probe import FINDINGS, show
from ton_pipeline.example import Example
from ton_pipeline.probe.forecast import Answered, Probed, Way, forecast, slices


def sample(both=0, only_think=0, only_skip=0, neither=0):
    """A thought takes 50 tokens, a skip 10, and the prompt 150."""
    outcomes = [(True, True)] * both + [(True, False)] * only_think + [(False, True)] * only_skip
    return [
        Answered(
            Example(str(n), "train", (Path(f"{n}.png"),), "?", "1", "number", columns={"easy": skip, "id": n}),
            150,
            Way(think, 70, 50),
            Way(skip, 2, 10),
        )
        for n, (think, skip) in enumerate(outcomes + [(False, False)] * neither)
    ]


@pytest.mark.parametrize(
    ("counts", "outside_thoughts", "finding"),
    [
        ({"both": 30, "only_think": 20, "neither": 14}, False, "helps"),
        ({"both": 150, "only_skip": 6, "neither": 44}, False, "never_think"),
        ({"both": 150, "only_skip": 6, "neither": 44}, True, "untaught"),
        ({"both": 196, "neither": 4}, True, "never_think"),
        ({"both": 8}, False, "too_few"),
        ({"both": 4, "neither": 196}, False, "too_weak"),
    ],
)
def test_the_finding(counts, outside_thoughts, finding, capsys):
    show(Probed(sample(**counts), outside_thoughts, {"exp/a/sft": 100, "exp/a/grpo": 25}), 0.05)
    said = capsys.readouterr().out
    assert [name for name, sentence in FINDINGS.items() if sentence in said] == [finding]
    assert ("Expect a saving" in said) == (finding not in ("never_think", "too_weak"))
    assert said.split()[-2:] == ["all", "2:05"]


def test_questions_on_one_image_are_one_observation():
    apart = sample(both=30, only_think=20, neither=14)
    together = [replace(e, example=replace(e.example, images=(Path(f"{n // 16}.png"),))) for n, e in enumerate(apart)]
    assert [forecast(each, 0.05, outside_thoughts=False).finding for each in (apart, together)] == ["helps", "too_few"]


def test_the_savings():
    found = forecast(sample(both=4, only_think=2, only_skip=1, neither=3), 0.05, outside_thoughts=False)
    savings = [(s.skips, s.output_tokens, s.all_tokens) for s in (found.cautious, found.bold, found.never_think)]
    assert savings == [(0.5, 0.4, 0.1), (0.8, 0.64, 0.16), (1, 0.8, 0.2)]


def test_slices_leave_out_columns_of_one_value_or_of_many():
    assert slices(sample(both=6, only_think=3, neither=1)) == [("easy", "False", 4, 0, 0.75), ("easy", "True", 6, 1, 1)]
