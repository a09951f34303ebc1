"""The views on predictions whose right values can be counted."""

import numpy as np
import pytest

from tests.results.warehouse.empty import empty_tables
from ton_pipeline.results.warehouse.loading import run_scripts

# p_skip, right when it thinks, right when it skips
ROWS = [(0.9, 1, 1), (0.8, 0, 1), (0.7, 1, 1), (0.7, 0, 0), (0.4, 1, 1), (0.3, 1, 0), (0.2, 1, 0), (0.1, 1, 0)]
FILL = """
INSERT INTO examples BY NAME
SELECT 'e' experiment, '{split}' || i example_id, '{split}' split, '3' answer, 'number' kind,
    '{split}' || i // {per_image} image_hash, if(s, 'easy', 'hard') "mode", 'x' "value"
FROM given;
INSERT INTO predictions BY NAME
SELECT 'e' experiment, 'a' arm, 0 seed, 'grpo' "checkpoint", '{split}' split, '{split}' || i example_id, m "mode",
    p p_skip, m = 'skip' OR (m = 'auto' AND p > 0.5) AS skipped,
    if(skipped, s, t) correct, if(skipped, 10, 50) completion_tokens
FROM given, unnest(['auto', 'think', 'skip']) modes(m)
"""
BASELINE = """
INSERT INTO predictions BY NAME
SELECT experiment, 'b' arm, 0 seed, 'sft' "checkpoint", split, example_id, 'auto' "mode", false skipped,
    right(example_id, 1)::INT < ? correct, 60 completion_tokens
FROM examples
"""


def warehouse(rows=ROWS, max_loss=0.01, budget=None, splits=("validation", "test"), per_image=2, baseline=None):
    """A thought takes 50 tokens and a skip 10. The model skips above a half.

    `baseline` is how many of the examples a baseline gets right, with 60 tokens each.
    """
    db = empty_tables()
    db.execute("ALTER TABLE examples ADD mode TEXT; ALTER TABLE examples ADD value TEXT")  # a user's own columns
    db.execute("INSERT INTO experiments VALUES ('e', 0.5, ?, 'a', ?)", [budget, baseline and "b"])
    db.execute("INSERT INTO arms VALUES ('e', 'a', ?)", [max_loss])
    db.execute(
        "CREATE TEMP TABLE given AS SELECT unnest(?) p, unnest(?) t, unnest(?) s, unnest(?) i",
        [*map(list, zip(*rows, strict=True)), list(range(len(rows)))],
    )
    for split in splits:
        db.execute(FILL.format(split=split, per_image=per_image))
    if baseline:
        db.execute(BASELINE, [baseline])
    run_scripts(db, "held_out", "costs", "baseline", "routing", "dial")
    return db


def on_test(db, columns, view, order="ALL"):
    return db.execute(f"SELECT {columns} FROM {view} WHERE split = 'test' ORDER BY {order}").fetchall()


def test_the_four_outcomes_the_lift_and_the_oracle():
    columns = "both_right, only_think, only_skip, neither, accuracy, random_accuracy, lift, oracle_gap"
    assert on_test(warehouse(), columns, "routing_stats") == [(3 / 8, 3 / 8, 1 / 8, 1 / 8, 7 / 8, 5 / 8, 2 / 8, 0)]


def test_the_interval_of_the_lift_is_a_bootstrap_by_image():
    rng = np.random.default_rng(0)
    p = rng.random(200).repeat(3)
    thinks, skips = rng.random(600) < 0.8, (rng.random(200).repeat(3) < p * 0.6)
    db = warehouse(list(zip(p.tolist(), thinks.tolist(), skips.tolist(), strict=True)), per_image=3)
    picks = (3 * rng.integers(200, size=(4000, 200, 1)) + np.arange(3)).reshape(4000, -1)
    skipped, edge = (p > 0.5)[picks], (skips * 1 - thinks)[picks]
    lifts = (skipped * edge).mean(1) - skipped.mean(1) * edge.mean(1)
    assert on_test(db, "lift_low, lift_high", "routing_stats")[0] == pytest.approx(
        np.quantile(lifts, [0.025, 0.975]), abs=0.003
    )


def test_the_dial_runs_from_the_forced_skip_to_the_forced_thought():
    db = warehouse()
    dial = on_test(db, "threshold, skip_rate, accuracy, mean_tokens", "dial")
    forced = {mode: tuple(rest) for mode, *rest in on_test(db, "mode, skip_rate, accuracy, mean_tokens", "arm_stats")}
    assert (dial[0], dial[-1]) == ((0, *forced["skip"]), (1, *forced["think"]))
    for threshold, _, accuracy, _ in dial:
        assert accuracy == sum(skip if p > threshold else think for p, think, skip in ROWS) / 8
    assert len(dial) == 8  # the two examples at 0.7 move together


@pytest.mark.parametrize(
    ("max_loss", "budget", "chosen"),
    [
        (0.01, None, (0.35, True, 7 / 8, 25)),
        (0.125, None, (0.25, True, 6 / 8, 20)),
        (0.01, 20, (0.25, True, 6 / 8, 20)),
        (0.01, 5, (0, False, 4 / 8, 10)),
    ],
)
def test_the_threshold_is_held_to_the_models_own_choice_where_that_is_better_than_the_baseline(
    max_loss, budget, chosen
):
    db = warehouse(max_loss=max_loss, budget=budget, baseline=5)
    assert on_test(db, "threshold, met, accuracy, mean_tokens", "thresholds") == [pytest.approx(chosen)]


def test_there_is_no_threshold_where_none_reaches_a_better_baseline_or_saves_tokens():
    assert on_test(warehouse(baseline=8), "*", "thresholds") == []
    assert on_test(warehouse([row for row in ROWS if row[0] != 0.4]), "*", "thresholds") == []


def test_there_is_none_where_it_loses_more_on_the_test_split_or_an_example_has_no_gold():
    db = warehouse()
    db.execute("UPDATE predictions SET correct = false WHERE example_id = 'test4' AND mode = 'skip'")
    assert db.execute("FROM thresholds").fetchall() == []
    db = warehouse()
    db.execute("UPDATE predictions SET correct = NULL WHERE example_id = 'validation7'")
    assert db.execute("FROM thresholds").fetchall() == []
    assert db.execute("SELECT accuracy FROM dial WHERE split = 'validation' AND threshold = 1").fetchall() == [(5 / 7,)]


def test_a_95th_percentile_takes_twenty_requests():
    db = warehouse()
    for count, p95 in ((19, None), (1, 2)):
        db.execute("INSERT INTO latencies SELECT 'e', 'a', 0, 'grpo', 'test', 'auto', '', 2 FROM range(?)", [count])
        assert on_test(db, "latency_mean, latency_p95", "(FROM arm_stats WHERE timed > 0)") == [(2, p95)]


def test_rows_that_the_choice_was_fitted_on_go_by_their_cross_validated_p_skip():
    """Held out, the choice would have skipped the three rows that need a thought first."""
    db = warehouse()
    db.execute("INSERT INTO choices SELECT 'e', 'a', 0, 'validation' || i, 1 - p FROM given")
    assert on_test(db, "threshold, skip_rate", "thresholds") == []
    db.execute("UPDATE predictions SET checkpoint = 'sft'")  # the model before the edit
    assert on_test(db, "threshold, skip_rate", "thresholds") == [(0.35, 5 / 8)]


def test_the_parts_of_the_saving_add_up_to_the_saving_against_the_baseline():
    rows = [(0.9, 1, 1), (0.9, 0, 1), (0.9, 1, 1), (0.8, 0, 0), (0.8, 0, 0), (0.7, 1, 0), (0.2, 1, 0), (0.1, 0, 0)]
    shares, saved = "skipped_right, skipped_wrong_anyway, skipped_lost", "saved_right, saved_wrong_anyway, saved_lost"
    db = warehouse(rows, baseline=8)
    assert on_test(db, shares, "routing_stats") == [(3 / 8, 2 / 8, 1 / 8)]
    assert on_test(db, f"{saved}, saved_by_length", "routing_stats") == [(15, 10, 5, 10)]
    assert on_test(db, "mean_tokens", "(FROM arm_stats WHERE mode = 'auto')") == [(20,), (60,)]
    assert on_test(warehouse(rows), f"{saved}, saved_by_length", "routing_stats") == [(15, 10, 5, None)]


def test_no_threshold_comes_from_the_test_split():
    assert on_test(warehouse(splits=["test"]), "*", "thresholds") == []


def test_slices_by_columns_that_are_named_like_ours():
    rows = on_test(warehouse(), "column_name, value, n, skip_rate", "(FROM slice_stats WHERE mode = 'auto')")
    assert rows == [
        ("kind", "number", 8, 0.5),
        ("mode", "easy", 4, 0.75),
        ("mode", "hard", 4, 0.25),
        ("value", "x", 8, 0.5),
    ]


@pytest.mark.parametrize(
    ("completion", "rate"),
    [
        ("<think>\n\n</think> let me count: 2 and 1 <answer>3</answer>", 0.25),
        (" <think>\n\n</think><answer>1 * 1 + 2 = 3</answer>", 0.25),
        ("<think>\n\n</think>\n<answer>\n12\n</answer>", 0),
        ("<think>let me count: 2 and 1</think><answer>3</answer>", 0),
    ],
)
def test_leaks(completion, rate):
    db = warehouse()
    db.execute("UPDATE predictions SET completion = ? WHERE example_id = 'test0'", [completion])
    assert on_test(db, "leak_rate", "routing_stats") == [(rate,)]
