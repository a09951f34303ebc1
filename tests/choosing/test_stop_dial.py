import pytest

from ton_pipeline.choosing.stop_dial import cheapest_setting, least_examples
from ton_pipeline.choosing.thought import Point, Thought


def scored(*points):
    """A thought of 100 tokens and a reply of 10, with a point every 10 tokens. Each is its `p_stop` and its loss."""
    own = [Point(n, 10 * n, 0, "1", not loss, None, not loss, loss) for n, (_, loss) in enumerate(points, 1)]
    return Thought("", "train", True, "", 110, 10, False, "1", None, own, ()), [p_stop for p_stop, _ in points]


def test_one_false_stop_loses_a_thought_however_many_of_its_points_are_right():
    thoughts = [scored((0.5, 0), (0.9, 0))] * 96 + [scored((0.6, 1), *[(0.99, 0)] * 8)] * 3
    careful, bold = (cheapest_setting(thoughts, max_loss, 0, 0) for max_loss in (0.03, 0.04))
    assert 0.65 < careful.threshold < 0.85
    assert (careful.loss, careful.mean_tokens) == (pytest.approx(0.01), 30)
    assert (bold.loss, bold.mean_tokens) == (pytest.approx(0.04), 20)


def test_lucky_stops_further_down_do_not_excuse_a_loss():
    thoughts = [scored((0.9, 1))] * 5 + [scored((0.5, -1))] * 94
    assert cheapest_setting(thoughts, 0.02, 0, 0) is None


def test_nothing_is_stopped_on_too_few_thoughts_below_the_lowest_threshold_or_into_stray_tags():
    thoughts = [scored((0.9, 0))] * least_examples(0.02)
    assert cheapest_setting(thoughts, 0.02, 0, 0).stop_rate == 1
    assert cheapest_setting(thoughts[1:], 0.02, 0, 0) is None
    assert cheapest_setting(thoughts, 0.02, 0.95, 0) is None
    assert cheapest_setting(thoughts * 9, 0.02, 0, 0.1) is None
