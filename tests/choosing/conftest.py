"""A tiny model that knows the format and tells colours apart, and has learned neither when to think nor the puzzle."""

import random
import shutil

import pytest
import torch
from PIL import Image

from tests.choosing import overthinker
from tests.helpers import made_once, model_source, write_csv
from ton_pipeline.answers.completion import SKIP, write_completion
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.example import Example
from ton_pipeline.project import Project

# Each colour's answer, its thought, and what the model answers without one.
COLOURS = {
    "red": ("1", "Red.", "1"),
    "green": ("2", "Green.", "0"),
    "blue": ("3", "Blue, so it is hard to see, and takes long.", "0"),
}
PUZZLE = "Guess."


def swatch(colour, seed):
    rng = random.Random(f"{colour}{seed}")
    return Image.new("RGB", (56, 56), tuple(rng.randint(0, 50) + 200 * (name == colour) for name in COLOURS))


@pytest.fixture(scope="session")
def undecided(tiny, tmp_path_factory):
    """It skips 40% of the time, whatever the colour. Asked the puzzle, it says 7 a quarter of the time, or else 8."""
    root = tmp_path_factory.mktemp("undecided")
    folder = shutil.copytree(tiny("qwen2_5_vl"), root / "model")
    source = model_source(Project(root), folder, 4096)
    model, prompter = source.load(), source.prompter
    packed, optimizer, steps = source.packed(model), torch.optim.Adam(model.parameters()), 300
    for step in range(steps):
        rows = []
        for colour, (answer, thought, hasty) in COLOURS.items():
            swatch(colour, f"taught{step % 20}").save(image := root / f"{colour}{step % 20}.png")
            for question, replies in {
                "Which?": [(thought, answer)] * 3 + [(SKIP, hasty)] * 2,
                PUZZLE: [(SKIP, "7")] + [(SKIP, "8")] * 3,
            }.items():
                prompt = prompter.prompt(Example("", "train", (image,), question, "", "number"), think_prompt)
                rows += [(prompt, prompter.target(write_completion(*reply))) for reply in replies]
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, 3 * (1 - step / steps))
        optimizer.zero_grad()
        (-torch.cat(packed.log_probs(model, rows)).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def swatches(project, undecided, monkeypatch):
    """An experiment on colours that the model has not seen. The question is the same for all."""
    monkeypatch.setattr("ton_pipeline.data.images.copies.NEAR", -1)  # a flat colour passes for a copy of a near one

    def experiment(colours=tuple(COLOURS), *, puzzle=False):
        (project.root / "data").mkdir(exist_ok=True)
        rows = [("image", "question", "answer", "split", "colour")]
        for colour in colours:
            for index, split in enumerate(["train"] * 12 + ["test"] * 8 + ["validation"] * 12):
                swatch(colour, index).save(project.root / "data" / (name := f"{colour}{index}.png"))
                asked = (PUZZLE, 7 if colour == "red" else 8) if puzzle else ("Which?", COLOURS[colour][0])
                rows.append((name, *asked, split, colour))
        write_csv(project.root / "data/t.csv", rows)
        return {
            "model": str(undecided),
            "precision": "float32",
            "image": {"max_pixels": 4096},
            "dataset": {"source": "table", "path": "data/t.csv", "kind": "number"},
            "sft": None,
            "grpo": {"steps": 1, "prompts_per_step": 4, "prompts_per_pass": 4, "beta": 0, "max_tokens": 96},
            "evaluate": {"max_tokens": 96, "splits": ["test"], "direct": False, "timed": 0},
            "report": {"baseline": False},
        }

    return experiment


@pytest.fixture(scope="session")
def overthinking(shared, tiny):
    return made_once(shared / "overthinker", lambda folder: overthinker.teach(folder, tiny("qwen3")))
