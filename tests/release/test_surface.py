"""The public surface. A name in surface.yaml stays for good: add to that file, and never take from it."""

import inspect
from pathlib import Path

import typer
import yaml

import ton_pipeline
from tests.helpers import run, sql, write_experiment
from ton_pipeline.cli.app import app
from ton_pipeline.cli.json_schema import json_schema
from ton_pipeline.data.settings import SOURCES, Dataset
from ton_pipeline.project import recipes

PINNED = yaml.safe_load(Path(__file__).with_name("surface.yaml").read_bytes())


def commands():
    return {
        name: ["|".join([each.opts[0], *getattr(type(each.default), "__members__", ())]) for each in command.params]
        for name, command in typer.main.get_command(app).commands.items()
    }


def keys():
    schema = json_schema()
    sections = {name: section["properties"] for name, section in schema["$defs"].items()}
    sections |= {"top": schema["properties"], "dataset": Dataset.model_json_schema()["properties"]}
    sections |= {name: source.model_json_schema()["properties"] for name, source in SOURCES.items()}
    return {
        name.lower(): ["|".join([key, *each.get("items", each).get("enum", ())]) for key, each in properties.items()]
        for name, properties in sections.items()
    }


def python():
    """A `?` marks an argument that has a default."""
    public = {name: getattr(ton_pipeline, name) for name in ton_pipeline.__all__ if name != "TonError"}
    classes = ton_pipeline.Model, type(ton_pipeline.open_project())
    methods = {f"{of.__name__}.{name}": each for of in classes for name, each in vars(of).items() if name[0] != "_"}
    return {
        name: [p.name + "?" * (p.default is not p.empty) for p in inspect.signature(each).parameters.values()]
        for name, each in (public | methods).items()
    }


def tables(project):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "scenes": 2}})
    run(project, stages=["dataset"])
    own = "from duckdb_columns() where not internal and schema_name = 'main'"
    columns = "list(column_name order by column_index)"
    return dict(sql(project, f"select table_name, {columns} {own} group by all"))


def pinned(part):
    return {name: words.split() for name, words in PINNED[part].items()}


def test_commands_and_recipes():
    assert commands() == pinned("commands")
    assert list(recipes()) == PINNED["recipes"].split()


def test_experiment_keys():
    assert keys() == pinned("keys")


def test_python_names():
    assert python() == pinned("python")
    assert issubclass(ton_pipeline.TonError, Exception)
    completion = ton_pipeline.Completion("", "", None, False)
    assert (completion.format_ok, completion.skipped) == (True, True)


def test_tables_and_columns(project):
    assert tables(project) == pinned("tables")
