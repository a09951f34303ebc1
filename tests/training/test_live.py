import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.helpers import PreemptedError, nodes, run, sql, write_experiment
from ton_pipeline import TonError, open_project
from ton_pipeline.cli.progress import Display
from ton_pipeline.cli.trackers import fill_trackers
from ton_pipeline.runtime.job import Event
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.training.step_log import sparkline


def test_sql_shows_the_steps_so_far_and_none_twice_after_a_resume(project, finished):
    seen, opened = [], open_project(project.root)

    def steps(stage="grpo"):
        return opened.sql("select step from training_steps where stage = $s", {"s": stage}).step.tolist()

    class Watcher(list):
        def append(self, event):
            if event.text == "steps":
                seen.append(steps())
                if len(seen) == 3:  # the step is logged, and its checkpoint is not yet saved
                    raise PreemptedError

    finished["grpo"] |= {"steps": 3, "beta": 0}
    write_experiment(project, finished | {"execution": {"checkpoint_seconds": 0}})
    with pytest.raises(PreemptedError):
        run(project, events=Watcher())
    assert (steps(), steps("sft")) == ([1, 2], [1, 2])
    (file,) = project.live("").parent.iterdir()
    file.write_bytes(file.read_bytes() + b'["steps", {"exp')
    project.warehouse.unlink()
    assert steps() == [1, 2]
    with pytest.raises(TonError, match="only the steps are there"):
        opened.sql("from skip_stats")
    run(project, events=Watcher())
    assert seen[1:] == [[1], [1, 2], [1], [1, 2], [1, 2, 3]]
    assert steps() == [1, 2, 3] and not file.exists()


def test_tensorboard_gets_the_curves_of_a_finished_run_once(project, finished):
    write_experiment(project, finished | {"report_to": ["tensorboard", "wandb"]})
    for _ in range(2):
        unsent, where = fill_trackers(Outputs(project), nodes(project), [])
    assert "not sent to wandb" in unsent and where.endswith(f"--logdir {project.state / 'trackers'}")
    (file,) = project.state.glob("trackers/exp/ton/sft/*/events.*")
    points = [
        (e.step, make_ndarray(e.tensor_proto).item())
        for e in EventAccumulator(str(file)).Reload().Tensors("train/loss")
    ]
    assert points == sql(project, "select step, loss::FLOAT from training_steps where stage = 'sft'")


def test_tensorboard_is_not_given_again_what_it_got_during_training(project, finished):
    write_experiment(project, finished | {"report_to": ["tensorboard"], "seeds": [1], "grpo": None, "evaluate": {}})
    run(project, stages=["corpus", "sft"])
    assert (during := list(project.state.rglob("events.*")))
    fill_trackers(Outputs(project), nodes(project), [])
    assert list(project.state.rglob("events.*")) == during


def test_a_sparkline_averages_a_long_run():
    assert (sparkline([3]), sparkline([0, 7, 3])) == ("▁", "▁█▄")
    assert sparkline([0, 2] * 6 + [8] * 12) == "▁" * 6 + "█" * 6


def test_a_log_line_gives_the_time_left_by_the_pace_since_a_resume(capsys):
    display = Display()
    display.started("a/sft", 0)
    display.event("a/sft", Event("steps", 50, 100), 20)
    display.event("a/sft", Event("steps", 60, 100), 60)
    assert capsys.readouterr().err == "  a/sft steps 60/100, 2:40 left\n"
