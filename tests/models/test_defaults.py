"""The date and the image limits, from the experiment's file to the prompt."""

import datetime
import shutil
from types import SimpleNamespace

import pytest
import transformers

from tests.helpers import example, nodes, plan, write_experiment
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.errors import TonError
from ton_pipeline.models import defaults
from ton_pipeline.models.families import FAMILIES, Family
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.stages.baseline import refuse_a_wrong_baseline, with_pinned_baseline


def launch(project, model, **keys):
    """The prompter of the last stage that loads the model, and whether looking at the model changed any asset."""
    experiment = {"model": str(model), "dataset": {"source": "scenes"}, "report": {"baseline": False}}
    write_experiment(project, experiment | keys)
    before = [node.code_version for node in nodes(project)]
    after = with_pinned_baseline(plan(project), "exp").nodes["exp"]
    params = [node.params for node in after if node.uses_model][-1]
    assert type(params).model_validate(params.as_json()).as_json() == params.as_json()
    return Prompter.of(model, params), before != [node.code_version for node in after]


def set_today(monkeypatch, day):
    date = SimpleNamespace(today=lambda: datetime.date(2031, 2, day), fromisoformat=datetime.date.fromisoformat)
    monkeypatch.setattr(defaults, "datetime", SimpleNamespace(date=date))


def test_an_experiment_keeps_its_first_date_and_stores_it(project, tiny, monkeypatch):
    asked = example(project.root, 0, images=0)
    for day in (3, 4):
        set_today(monkeypatch, day)
        prompter, changed = launch(project, tiny("smollm3"))
        assert "03 Feb 2031" in prompter.prompt(asked, think_prompt).text
        assert changed == (day == 3)
    assert {node.params.as_json()["prompt"]["date"] for node in nodes(project) if node.uses_model} == {"2031-02-03"}
    prompter, _ = launch(project, tiny("smollm3"), prompt={"date": "2029-12-31"})
    assert "31 Dec 2029" in prompter.prompt(asked, think_prompt).text


def test_a_run_that_was_planned_without_the_date_is_refused(project, tiny):
    write_experiment(
        project, {"model": str(tiny("smollm3")), "dataset": {"source": "scenes"}, "prompt": {"thinks": True}}
    )
    with pytest.raises(TonError, match="planned before its model's chat template"):
        refuse_a_wrong_baseline(plan(project), "exp")
    refuse_a_wrong_baseline(plan(project), "exp")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "gemma3_text"])
def test_nothing_goes_stale_where_there_is_no_date_and_the_limits_held_already(project, tiny, family):
    assert not launch(project, tiny(family), image={"min_pixels": 3136, "max_pixels": 501760})[1]


def test_what_was_trained_as_if_a_thinking_model_did_not_think_goes_stale(project, tiny):
    folder = shutil.copytree(tiny("qwen3"), project.root / "model")
    assert not launch(project, folder)[1]
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    prompter, changed = launch(project, folder)
    assert (prompter.native, prompter.untrained_tags, changed) == (True, [], True)


def image_tokens(project, prompter, side):
    return prompter.prompt(example(project.root, 0, size=(side, side)), think_prompt).ids.count(prompter.image_id)


def copy_with_images(project, source, **settings):
    folder = shutil.copytree(source, project.root / "model")
    processor = read_json(file := folder / "processor_config.json")
    write_json(file, processor | {"image_processor": processor["image_processor"] | settings})
    return folder


@pytest.mark.parametrize(("image", "tokens"), [({"min_pixels": 3136}, 4), ({"max_pixels": 501760}, 64)])
def test_a_minimum_is_obeyed_at_its_default_value_too(project, tiny, image, tokens):
    folder = copy_with_images(project, tiny("qwen3_vl"), size={"shortest_edge": 65536, "longest_edge": 16777216})
    assert image_tokens(project, launch(project, folder, image=image)[0], 32) == tokens


@pytest.mark.parametrize(
    ("image", "tokens"), [({}, 16**2), ({"max_pixels": 10_000}, 11**2), ({"min_pixels": 30_000}, 23**2)]
)
def test_gemma_4_gets_a_budget_of_tokens_within_the_limits(project, tiny, image, tokens):
    prompter, changed = launch(project, copy_with_images(project, tiny("gemma4"), max_soft_tokens=280), image=image)
    assert (image_tokens(project, prompter, 300), changed) == (tokens, bool(image))


@pytest.mark.parametrize(("image", "tokens"), [({}, 100), ({"max_pixels": 12544}, 16)])
def test_a_family_without_a_fast_path_obeys_where_its_processor_scales_by_area(project, tiny, image, tokens):
    folder = shutil.copytree(tiny("qwen2_5_vl"), project.root / "model")
    image_id = read_json(folder / "config.json")["image_token_id"]
    transformers.Qwen2VLConfig(image_token_id=image_id).save_pretrained(folder)
    prompter, _ = launch(project, folder, image=image)
    assert (prompter.family, image_tokens(project, prompter, 280)) == (None, tokens)


@pytest.mark.parametrize(
    ("family", "own", "image", "message"),
    [
        ("gemma3", {"size": {"height": 896, "width": 896}}, {"max_pixels": 501760}, "max_pixels: .* at 802816 pixels"),
        ("gemma4", {}, {"max_pixels": 4096}, "max_pixels: Gemma 4 .* 4480, 8960"),
        ("llava", {}, {"min_pixels": 4096}, "min_pixels: this `llava` model .* at 1024 pixels"),
        ("smolvlm", {}, {"min_pixels": 9000}, "min_pixels: this `idefics3` model .* at 4096 pixels"),
    ],
)
def test_a_limit_that_a_model_cannot_obey_is_refused_by_name_before_the_run(project, tiny, family, own, image, message):
    with pytest.raises(TonError, match=rf"image\.{message}"):
        launch(project, copy_with_images(project, tiny(family), **own), image=image)


def test_the_models_that_are_not_asked_about_max_pixels_are_those_whose_family_sets_it():
    setting = {name for name, family in FAMILIES.items() if type(family).limit_images is not Family.limit_images}
    assert setting == set(defaults.ALWAYS_OBEY_MAX_PIXELS)
