"""An export scales an image of more than 8 bits as its dataset did."""

import math

import pytest
from PIL import Image

from tests.helpers import run, sql, tiny_experiment, write_experiment
from tests.serving.exports import in_process, user_turn
from ton_pipeline import Model
from ton_pipeline.cli.export import export_arm


def test_flat_images_at_three_levels_stay_apart_and_are_seen_as_in_the_evaluation(project, tiny):
    experiment = tiny_experiment(project, tiny("smolvlm"), sft=None, grpo=None)
    write_experiment(project, experiment | {"evaluate": {"modes": ["skip"], "max_tokens": 24, "timed": 0}})
    files = [project.root / f"data/{number}.png" for number in (9, 10, 11)]
    for file, level in zip(files, (1000, 4000, 16000), strict=True):
        Image.new("I;16", (32, 32), level).save(file)
    run(project)
    export_arm(project, "exp", folder := project.root / "export", None, None)
    rows = sql(
        project,
        "select ln(p_skip) from predictions join examples using (example_id) where mode = 'skip' order by answer",
    )
    model, answer = Model(folder), in_process(folder)
    asked = [model.ask(file, "How many?").p_skip for file in files]
    served = [answer(messages=[user_turn(file, "How many?")], mode="skip")["choices"][0]["message"] for file in files]
    assert [math.log(p_skip) for p_skip in asked] == pytest.approx([row[0] for row in rows], abs=1e-3)
    assert [message["p_skip"] for message in served] == pytest.approx(asked, rel=1e-3, abs=0)
    assert max(rows)[0] - min(rows)[0] > 0.1  # each on a scale of its own, they would be one image
