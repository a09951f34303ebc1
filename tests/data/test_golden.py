"""What the stage `dataset` makes of a range of inputs is pinned to its version, so stored datasets go stale with it."""

import dataclasses

from PIL import Image

from tests.data import layouts
from tests.data.layouts import Q, assistant, read, system, user
from tests.helpers import ingest, save_pictures, write_csv
from ton_pipeline.hashing import digest
from ton_pipeline.stages.dataset import STAGE

PINNED = {2: "3d95e466b7afdea453ddc952f5c95634"}
"""Never edit an entry. Raise `DatasetStage.version`, and add one."""

GOLDS = [
    *("7", "007", "1.10", "3/4", "5 cm", "12%", "1,200", "twelve", "12-14", "9:30", "25/03/2021", "03/04/2021"),
    *("\\frac{1}{2}", "2\\sqrt{3}", "x^2+1", "(1, 2)", "blue", "NA", "#N/A", "", "['sofa', 'couch']", "[0.2, 0.4]"),
    *("2.700000047683716", '{"action": "home"}', "Add 2 and 6, which gives <<2+6=8>>8.\n#### 8"),
]


def table(project):
    save_pictures(project.root, len(GOLDS), (40, 20))
    for level in (1000, 4000):
        Image.new("I;16", (8, 8), level).save(project.root / f"{level}.png")
    rows = [(f"{n}.png", "<image>\nWhat is it?", "", gold, n % 3) for n, gold in enumerate(GOLDS)]
    rows += [(f"{n}.png", "Which?", "['axe', 'rake', 'hoe']", gold, 0) for n, gold in enumerate(["0", "2", "b", "hoe"])]
    rows += [
        ("0.png", "Tap it.", "", "[10, 5]", 0),
        ("1000.png", "Lit?", "", "no", 0),
        ("4000.png", "Lit?", "", "no", 0),
    ]
    write_csv(project.root / "t.csv", [("Image", "Question", "Options", "Answer", "Batch No."), *rows], delimiter=";")
    examples, rejects = ingest(project, path="t.csv", max_rejected=1)
    return examples, [reject["reason"] for reject in rejects]


def test_a_change_of_behaviour_needs_a_new_version(project):
    follow_up = {
        "messages": [system("Use litres."), user(Q), assistant("12"), user("And twice that?"), assistant("24")]
    }
    records = [*layouts.WITH_A_THOUGHT.values(), *layouts.WITHOUT_A_THOUGHT.values(), follow_up]
    records += [*(each[0] for each in layouts.OTHERS.values()), *map(layouts.chat, layouts.PROSE)]
    records += [{"question": "Which is a gas?", "correct_answer": "neon", "distractor1": "tin", "distractor2": "oak"}]
    outputs = [table(project)]
    outputs += [read(project, records, golds="optional", unused=["label"], max_rejected=1)]
    outputs += [read(project, [record, layouts.chat("1", "One?")], max_rejected=1) for record in records]
    plain = [
        ([dataclasses.asdict(each) | {"images": [image.stem for image in each.images]} for each in examples], reasons)
        for examples, reasons in outputs
    ]
    assert digest(plain) == PINNED.get(STAGE.version), "The stage reads differently. Raise its version, and pin that."
