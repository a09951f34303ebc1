import random

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.corpus.stage import thought_dropout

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
