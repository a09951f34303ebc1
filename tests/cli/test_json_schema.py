import json

import pytest
import yaml
from jsonschema import Draft7Validator

from tests.helpers import nodes, ton
from ton_pipeline.cli.json_schema import json_schema, with_sweeps
from ton_pipeline.project import recipes


def faults(text):
    return [error.message for error in Draft7Validator(with_sweeps(json_schema())).iter_errors(yaml.safe_load(text))]


def test_init_names_a_schema_that_it_writes(project):
    ton(project, "init", "smoke")
    name = (project.root / "experiments/smoke.yaml").read_text().splitlines()[0].split("$schema=")[1]
    schema = json.loads((project.root / "experiments" / name).read_text())
    Draft7Validator.check_schema(schema)
    assert schema == with_sweeps(json_schema())
    assert nodes(project, "smoke")


def test_every_recipe_and_an_own_source_fit():
    assert {name: found for name, file in recipes().items() if (found := faults(file.read_text()))} == {}
    assert faults("dataset: {source: mine.py:trays, shelf: 3}") == []
    assert faults("corpus: {dropout: [0.2, 0.5]}\narms: {a: {model: [a/b, a/c]}}") == []


@pytest.mark.parametrize(
    "text",
    [
        "corpus: {dropuot: 0.5}",
        "corpus: {dropout: 50}",
        "corpus: {dropout: [0.2, 50]}",
        "arms: {a: {grpo: {engine: fast}}}",
        "arms: {a: {dataset: {source: scenes}}}",
        "dataset: {source: scenes, path: t.csv}",
        "dataset: {source: tabel}",
        "dataset: {source: scenes, splits: {test: {source: table, scenes: 3}}}",
        "parts: {a: {extends: smoke, seed: 1}}",
    ],
)
def test_a_slip_is_marked(text):
    assert faults(text)
