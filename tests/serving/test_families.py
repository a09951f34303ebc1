"""Each newer family, and one without a fast path, from a table through the routed objective to an export."""

import re
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import artifact, plan, run, sql, tiny_experiment, write_csv, write_experiment
from tests.tiny_models import NEWER_FAMILIES
from ton_pipeline import Model, TonError
from ton_pipeline.cli.export import export_arm
from ton_pipeline.cli.serve import Serving, serve
from ton_pipeline.data.examples import image_path
from ton_pipeline.serving.loading import Export
from ton_pipeline.stages.baseline import with_pinned_baseline

IN_CI = ("qwen3_5", "llava")


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=() if each in IN_CI else pytest.mark.slow) for each in (*NEWER_FAMILIES, "llava")],
)
def test_the_export_answers_as_it_was_evaluated(project, tiny, family):
    experiment = tiny_experiment(project, tiny(family), choice={}, prompt={"system": "Be {{ brief }}."})
    experiment["prompt"] = {} if family == "llava" else experiment["prompt"]
    sees = family not in ("qwen3", "gemma3_text", "smollm3")
    splits = ["train"] * 4 + ["test"] * 2 + ["validation"] * 4
    rows = [(f"{n}.png", f"Is {n} one?", 1, "Ones.", split) for n, split in enumerate(splits)]
    write_csv(
        project.root / "data/t.csv",
        [r[not sees :] for r in [("image", "question", "answer", "thought", "split"), *rows]],
    )
    experiment["sft"] |= {"steps": 30, "learning_rate": 0.01}
    experiment["grpo"] |= {"steps": 1, "generations": 4, "think_price": 0.1, "max_tokens": 40}
    experiment["evaluate"] |= {"checkpoints": ["grpo"], "splits": ["test"], "max_tokens": 40}
    write_experiment(project, experiment)
    with_pinned_baseline(plan(project), "exp")
    run(project)
    native = family in ("qwen3_5", "qwen3_vl_thinking", "qwen3", "gemma4", "smollm3")
    assert ("think_block" in artifact(project, "choice").metrics) == native
    starts = "select mode, bool_and(regexp_matches(completion, '^ ?<think>\\s*</think>')) from rollouts group by all"
    assert dict(sql(project, starts)) == {"think": False, "skip": True}

    export_arm(project, "exp", folder := project.root / "export", None, None)
    assert '"grpo.think_price": 0.1' in (text := (folder / "README.md").read_text()) and text.count("think_price") == 1
    if family == "qwen3_5":  # in float32
        with pytest.raises(TonError, match=r"linear attention.*Use `--engine transformers`"):
            serve(Export(folder), Serving(0, "vllm", Path(sys.executable)))
    model, card = Model(folder), {}
    exec(re.search("```py\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], card)
    ask, prompter = card["load"](folder), model._prompter
    evaluated = sql(
        project, "select image_hash, question, mode, completion from predictions join examples using (example_id)"
    )
    assert len(evaluated) == 6
    for image, question, mode, completion in evaluated:
        file = image_path(project, image) if sees else None
        assert model.ask(file, question, mode).completion == completion
        if mode == "auto" and not prompter.temperature:  # the card's program has draws of its own
            reply = ask(Image.open(file), question) if sees else ask(question)
            assert reply == prompter.control.sub("", prompter.block.with_own_tags(completion))
