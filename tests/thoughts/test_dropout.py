import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import artifact, run, sql, tiny_experiment, write_csv, write_experiment
from tests.tiny_models import SAYS
from ton_pipeline.answers.completion import SKIP
from ton_pipeline.thoughts.dropout import adaptive_rates, thought_dropout

IDS = [f"example-{number}" for number in range(1000)]


def dropped(ids, rate, seed=0):
    return {each for each in ids if thought_dropout(each, "Two cubes.", rate, seed) == SKIP}


def test_the_rate_is_realised():
    assert dropped(IDS, 0) == set()
    assert 450 < len(dropped(IDS, 0.5)) < 550
    assert dropped(IDS, 1) == set(IDS)


def test_the_draw_depends_on_seed_and_example_alone():
    assert dropped(random.Random(0).sample(IDS, 1000), 0.5) == dropped(IDS, 0.5) != dropped(IDS, 0.5, seed=1)
    assert dropped(IDS, 0.2) < dropped(IDS, 0.5) < dropped(IDS, 0.8)


def test_a_kept_thought_never_starts_like_a_skip():
    assert thought_dropout("a", "\n\n Two cubes.", 0, 0) == "Two cubes."


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.floats(0, 1))
def test_adaptive_rates_keep_their_mean_and_follow_the_pass_rates(passes, mean):
    rates = adaptive_rates(sorted(passes), mean)
    assert sum(rates) / len(rates) == pytest.approx(mean, abs=1e-3)
    assert rates == sorted(rates)


def test_adaptive_rates_leave_both_forms():
    assert adaptive_rates([0, 0.25, 0.75, 1], 0.5) == pytest.approx([0.05, 0.25, 0.75, 0.95])


def test_what_the_base_model_can_answer_is_dropped_more(project, tiny):
    """The model says one sentence to anything, so it passes just where that is the answer."""
    experiment = tiny_experiment(project, tiny("talking"), corpus={"adaptive": True, "samples": 4})
    experiment["dataset"]["kind"] = "text"
    rows = [(f"{i % 11}.png", f"What {i}?", SAYS if i % 2 else "no", "I look.", "train") for i in range(40)]
    header, held_out = ("image", "question", "answer", "thought", "split"), ("11.png", "What?", "no", "", "test")
    write_csv(project.root / "data/t.csv", [header, *rows, held_out])
    write_experiment(project, experiment)
    run(project, stages=["dataset", "thoughts", "pass_rates", "corpus"])
    corpus = artifact(project, "corpus").folder / "corpus.parquet"
    joined = f"examples join pass_rates using (example_id) join '{corpus}' using (example_id)"
    known, unknown = sql(
        project, f"select avg(pass_rate), avg(dropped::int) from {joined} group by answer order by answer"
    )
    assert min(known) > 0.7
    assert max(unknown) < 0.3
