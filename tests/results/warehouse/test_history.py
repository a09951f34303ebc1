import pytest

from tests.helpers import run, sql, ton, write_csv, write_experiment
from ton_pipeline.cli.export import show_report
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.summary import summary
from ton_pipeline.errors import TonError
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.warehouse.history import VIEWS
from ton_pipeline.results.warehouse.query import Result

MADE = "select distinct parameters->>'$.corpus.dropout', is_current, stale_reason from history.skip_stats order by all"


def page(project):
    return project.report("exp").read_text()


def test_the_current_part_of_history_is_the_main_schema(project, finished):
    tables = ["examples", "thoughts", "training_steps", "rollouts", "predictions", *VIEWS.split()]
    for name in tables:
        added = "output_key, is_current, stale_reason, parameters, created"
        current = sql(project, f"select * exclude ({added}) from history.{name} where is_current order by all")
        assert current == sql(project, f"from {name} order by all"), name
    assert len(sql(project, "from history.rollouts")) == 2 * len(sql(project, "from rollouts")) > 0


def test_a_users_column_that_is_named_like_one_of_historys_gets_a_prefix(project, finished):
    names = ["id", "ancestor", "created", "is_current", "seed", "mode"]
    rows = [(f"{i}.png", "How many?", 7, "test", *[f"v{i % 2}"] * len(names)) for i in range(4)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split", *names), *rows])
    write_experiment(project, finished | {"sft": None, "grpo": None, "evaluate": {"max_tokens": 8, "timed": 0}})
    run(project)
    show_report(project, "exp")
    assert "By id" in page(project)
    own = "select distinct id, source_created, source_is_current from history.examples where is_current order by all"
    assert sql(project, own) == [("v0",) * 3, ("v1",) * 3]


def test_an_edit_moves_results_to_history_and_marks_the_page_and_a_revert_undoes_both(project, finished):
    show_report(project, "exp")
    clean = page(project)
    write_experiment(project, finished | {"corpus": {"dropout": 0.8}})
    ton(project, "status")
    assert "This page is out of date:</strong> corpus.dropout 0.5 → 0.8" in page(project)
    with pytest.raises(TonError, match=r"no current results: corpus.dropout 0.5 → 0.8.*history.skip_stats"):
        show_report(project, "exp")
    assert sql(project, "from skip_stats") == []
    assert sql(project, MADE) == [(f"{old}", False, f"corpus.dropout {old} → 0.8") for old in (0.2, 0.5)]
    assert "Note: exp is out of date" in ton(project, "sql", "from skip_stats").stderr
    write_experiment(project, finished)
    publish(project)
    assert (page(project), sql(project, MADE)[1]) == (clean, ("0.5", True, None))


@pytest.mark.parametrize("accident", ["data", "file"])
def test_the_last_results_stay_while_an_experiment_cannot_be_planned(project, finished, accident):
    write_experiment(project, finished | {"report": {"margin": 0.9, "baseline": False}})
    show_report(project, "exp")
    before = [sql(project, f"from {name} order by all") for name in ("skip_stats", "verdicts", "examples")]
    if accident == "data":
        (project.root / "data").rename(project.root / "away")
        show_report(project, "exp")
    else:
        write_experiment(project, "model: <b>\ncorpus: [")
        publish(project)
    assert [sql(project, f"from {name} order by all") for name in ("skip_stats", "verdicts", "examples")] == before
    ((_, reason),) = sql(project, "from out_of_date")
    assert reason.startswith(f"there is no {project.root}/data/t.csv" if accident == "data" else "exp.yaml: line 2")
    assert sql(project, MADE)[1] == ("0.5", False, reason)
    assert "This page is out of date" in page(project) and "<stream" not in page(project)


def test_a_verdict_waits_for_the_arms_that_it_is_about(project, finished):
    arms = {"ton": {}, "later": {"seeds": [5]}}
    for report in ({"arm": "later", "baseline": "ton"}, {"baseline": "later"}):
        write_experiment(project, finished | {"arms": arms, "report": report | {"margin": 0.9}})
        show_report(project, "exp")
        assert "<h1>exp: no verdict</h1>" in page(project) and ">pass<" not in page(project)
        assert "<pre>ton run exp --arm later</pre>" in page(project) and "no results of later yet" in page(project)
    assert summary(publish(project), "exp")[-1].split(" --project")[0].endswith("ton run exp --arm later")


def test_with_many_arms_the_verdicts_grow_with_the_arms_and_not_their_pairs(project, finished):
    counts = []
    for count in (2, 20, 40):
        write_experiment(project, finished | {"arms": {f"a{n}": {} for n in range(count)}})
        publish(project)
        counts += sql(project, "select count(*) from verdicts")[0]
    assert counts == [6 * 5, 20 * 6 + 19 * 9, 40 * 6 + 39 * 9]


def test_intervals_resample_the_groups(project, finished):
    """The model is never right, so the interval's upper end depends on the number of groups alone."""
    rows = [
        (f"{i}.png", "How many?", 7, "test", f" Tray {i // 4}".swapcase() if i % 2 else f"Tray {i // 4}")
        for i in range(12)
    ]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split", "Tray No."), *rows])
    finished |= {"sft": None, "grpo": None, "evaluate": {"max_tokens": 8, "timed": 0}}
    write_experiment(project, finished)
    write_experiment(project, finished | {"dataset": finished["dataset"] | {"group_by": "Tray No."}}, "grouped")
    run(project), run(project, "grouped")
    highs = dict(sql(project, "select distinct experiment, accuracy_high from skip_stats"))
    assert highs == pytest.approx({"exp": 3.8415 / (12 + 3.8415), "grouped": 3.8415 / (3 + 3.8415)})
    reach = dict(sql(project, "select experiment, max(difference_high) from verdicts group by all"))
    assert reach["grouped"] > 1.5 * reach["exp"]


def test_a_table_folds_long_cells_and_aligns_wide_characters(capsys):
    print_table(Result(["text", "n"], [("表格", 12), ("x" * 72, None)]))
    assert capsys.readouterr().out.splitlines() == [
        "text" + " " * 69 + "n",
        "─" * 74,
        "表格" + " " * 68 + "12",
        "x" * 70,
        "xx",
    ]
