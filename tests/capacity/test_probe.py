from dataclasses import replace
from pathlib import Path

import pytest

from ton_pipeline.capacity.probe import Finding, Lengths, Pair, savings, slices
from ton_pipeline.cli.probe import show
from ton_pipeline.example import Example

TAUGHT = Lengths(prompt=150, think=50, skip=10)


def pairs(both=0, only_think=0, only_skip=0, neither=0, skips_well_formed=True):
    """The model's own thought takes 100 tokens, its skip 10, and the prompt 200."""
    outcomes = [(True, True)] * both + [(True, False)] * only_think + [(False, True)] * only_skip
    return [
        Pair(
            Example(str(n), "held_out", (Path(f"{n}.png"),), "?", "1", "number", columns={"easy": skip, "id": n}),
            {"correct": think, "format_ok": True, "completion_tokens": 100, "prompt_tokens": 200},
            {"correct": skip, "format_ok": skips_well_formed, "completion_tokens": 10, "prompt_tokens": 200},
        )
        for n, (think, skip) in enumerate(outcomes + [(False, False)] * neither)
    ]


@pytest.fixture
def findings(capsys):
    def of(sample, taught=None):
        show(sample, 0.05, taught)
        said = capsys.readouterr().out
        return [finding for finding in Finding if finding.value in said]

    return of


@pytest.mark.parametrize(
    ("counts", "taught", "finding"),
    [
        ({"both": 30, "only_think": 20, "neither": 14}, None, Finding.HELPS),
        ({"only_think": 64, "skips_well_formed": False}, None, Finding.MALFORMED),
        ({"both": 150, "only_skip": 6, "neither": 44}, None, Finding.NEVER_THINK),
        ({"both": 150, "only_skip": 6, "neither": 44}, TAUGHT, Finding.UNDERTRAINED),
        ({"both": 196, "neither": 4}, TAUGHT, Finding.NEVER_THINK),
        ({"both": 8}, None, Finding.TOO_FEW),
        ({"both": 4, "neither": 196}, None, Finding.TOO_WEAK),
    ],
)
def test_the_finding(findings, counts, taught, finding):
    assert findings(pairs(**counts), taught) == [finding]


def test_questions_on_one_image_are_one_observation(findings):
    apart = pairs(both=30, only_think=20, neither=14)
    together = [replace(p, example=replace(p.example, images=(Path(f"{n // 16}.png"),))) for n, p in enumerate(apart)]
    assert findings(apart) + findings(together) == [Finding.HELPS, Finding.TOO_FEW]


def test_the_savings_count_the_completions_that_sft_teaches():
    assert savings(pairs(both=4, only_think=2, only_skip=1, neither=3), Finding.HELPS, TAUGHT)[1:] == [
        "Never thinking saves 80% of the output tokens and 20% of all tokens, which is the most that can be saved.",
        "Skipping the 50% that need no thought saves 40% of the output tokens and 10% of all tokens.",
        "Thinking only where it helped saves 64% of the output tokens and 16% of all tokens.",
    ]


def test_without_sft_the_savings_count_the_models_own_completions_unless_they_are_malformed():
    (most,) = savings(pairs(both=8), Finding.TOO_FEW, None)
    assert "90% of the output tokens and 30% of all tokens" in most
    (none,) = savings(pairs(both=8), Finding.MALFORMED, None)
    assert "cannot tell" in none


def test_slices_leave_out_columns_of_one_value_or_of_many():
    found = slices(pairs(both=6, only_think=3, neither=1))
    assert {key: len(part) for key, part in found.items()} == {("easy", "False"): 4, ("easy", "True"): 6}
