"""No name of a user's column can meet one of ours, or a word of SQL."""

import re

import duckdb
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.helpers import run, sql, write_csv, write_experiment
from tests.results.scripted import ARMS, replies, script, text_of
from ton_pipeline.cli.export import show_report
from ton_pipeline.project import Project

ALIASES = [*"bceloprstv", "example", "examples_file", "origins_file", "rowid", "id", "_key", "items", "values"]
PARTS = re.compile("image|option|choices|thought$|wrong|^input$", re.IGNORECASE)
"""A column of such a name is read as a part of the example, or could be one, unless `dataset.unused` lists it."""
FIGURES = ("skip_stats", "arm_stats", "verdicts", "routing_stats", "dial", "thresholds", "history.skip_stats")


def run_with(project, model, names):
    """Column number i has two labels of its own. The roles are named, so that no other column takes one."""
    splits = ["test"] * 8 + ["validation"] * 4 + ["train"]
    rows = [(f"Row {n}?", 1, split, *(f"c{i}x{n % 2}" for i in range(len(names)))) for n, split in enumerate(splits)]
    write_csv(project.root / "t.csv", [("the question", "the answer", "the split", *names), *rows])
    columns = {"question": "the question", "answer": "the answer", "split": "the split"}
    dataset = {"path": "t.csv", "columns": columns, "unused": list(filter(PARTS.search, names))}
    keys = {"sft": None, "grpo": None, "evaluate": {"timed": 0, "direct": False}, "report": {"baseline": "told"}}
    write_experiment(project, {"model": model, "dataset": dataset, "arms": ARMS, **keys})
    run(project)
    show_report(project, "exp")
    figures = "columns(lambda name: name not in ('output_key', 'parameters', 'created'))"
    return [sql(project, f"select {figures} from {name} order by all") for name in FIGURES]


def test_the_run_the_warehouse_and_the_report_hold_under_any_names(tiny, tmp_path_factory, monkeypatch):
    script(monkeypatch, replies(lambda n, mode: n == 3 and mode == "skip"))
    model, plain = str(tiny("llama")), Project(tmp_path_factory.mktemp("plain"))
    figures = run_with(plain, model, [])
    ours = sql(plain, "select unnest([column_name, table_name]) from duckdb_columns() where not internal")
    keywords = duckdb.execute("select keyword_name from duckdb_keywords()").fetchall()
    ours, keywords = (sorted({name for (name,) in found}) for found in (ours, keywords))
    word = st.sampled_from(ours) | st.sampled_from(ALIASES) | st.sampled_from(keywords)
    cased = word.flatmap(lambda name: st.tuples(*(st.sampled_from([c, c.upper()]) for c in name)).map("".join))

    @settings(max_examples=3, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.lists(cased, min_size=40, max_size=60, unique_by=str.casefold))
    @example(list(dict.fromkeys([*ALIASES, *ours])))
    def holds(names):
        project = Project(tmp_path_factory.mktemp("named"))
        assert run_with(project, model, names) == figures
        for schema, view in sql(project, "select schema_name, view_name from duckdb_views() where not internal"):
            sql(project, f"from {schema}.{view} limit 1")
        values = {f"c{i}x{n}" for i in range(len(names)) for n in (0, 1)}
        assert values <= {value for (value,) in sql(project, "select distinct value from slice_stats")}
        assert values <= set(text_of(project).split())

    holds()
