"""A table that release 0.1 read rightly keeps its key, and one that it misread is read again."""

import pytest

from tests.helpers import artifact, ingest, nodes, not_fresh, save_pictures, write_csv, write_experiment
from ton_pipeline.runtime.store.files import write_json

KEYS_OF_0_1 = {
    "source",
    "kind",
    "use",
    "columns",
    "question",
    "offer_labels",
    "image_root",
    "path",
    "sheet",
    "encoding",
}
KEYS_OF_0_1 |= {"decimal", "fractions", "group_by", "limit", "max_rejected", "max_pixels", "seed", "splits"}


def table(project, gold):
    save_pictures(project.root, 1)
    write_csv(project.root / "t.csv", [("image", "question", "answer"), ("0.png", "Q?", gold)])


def planned(project, **keys):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "table", "path": "t.csv", **keys}})
    return nodes(project)[0].params.as_json()


def test_a_table_of_texts_has_the_parameters_that_it_had(project):
    table(project, "cat")
    assert (params := planned(project)) == planned(project, kind="text")
    assert (params.keys(), params["dataset"].keys()) == ({"dataset", "data_files", "version"}, KEYS_OF_0_1)


@pytest.mark.parametrize(("older", "kind"), [(True, "text"), (False, "number")])
def test_numbers_stay_text_only_where_the_older_release_stored_them_so(project, older, kind):
    table(project, "4")
    ingest(project, source="table", path="t.csv", kind="text")
    stored = artifact(project, "dataset")
    if older:
        write_json(stored.folder / "manifest.json", stored.manifest | {"figures": {"examples": 1}})
    planned(project)
    assert ("dataset" in not_fresh(project)) == (not older)
    assert ingest(project, source="table", path="t.csv")[0][0].kind == kind
    assert ingest(project, source="table", path="t.csv", kind="auto")[0][0].kind == "number"


@pytest.mark.parametrize(
    "gold", ["['cat', 'kitten']", "#N/A", "It is a small one, so \\boxed{cat}.", "2.700000047683716"]
)
def test_a_table_that_was_misread_has_other_parameters(project, gold):
    table(project, gold)
    assert planned(project, kind="text")["reading"]
