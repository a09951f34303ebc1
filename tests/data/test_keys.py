"""A table's key names only the settings and the reading rules that bear on it, so new ones make nothing stale."""

import pytest

from tests.helpers import nodes, save_pictures, write_csv, write_experiment

ALWAYS_IN_THE_KEY = {
    *("source", "kind", "use", "columns", "question", "offer_labels", "image_root", "path", "sheet", "encoding"),
    *("decimal", "fractions", "group_by", "limit", "max_rejected", "max_pixels", "seed", "splits"),
}


def table(project, gold):
    save_pictures(project.root, 1)
    write_csv(project.root / "t.csv", [("image", "question", "answer"), ("0.png", "Q?", gold)])


def planned(project, **keys):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "table", "path": "t.csv", **keys}})
    return nodes(project)[0].params.as_json()


def test_a_table_of_texts_has_the_kind_text_and_no_unset_keys(project):
    table(project, "cat")
    assert (params := planned(project)) == planned(project, kind="text")
    assert (params.keys(), params["dataset"].keys()) == ({"dataset", "data_files", "version"}, ALWAYS_IN_THE_KEY)


@pytest.mark.parametrize(
    "gold", ["['cat', 'kitten']", "#N/A", "It is a small one, so \\boxed{cat}.", "2.700000047683716"]
)
def test_a_table_that_a_reading_rule_changes_names_it_in_its_key(project, gold):
    table(project, gold)
    assert planned(project, kind="text")["reading"]
