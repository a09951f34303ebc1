"""Each recipe through all its stages, scaled down, on a tiny model."""

import json
import shutil

import pytest
import yaml

from tests.helpers import DATA, needs_data, picture, plan, run, save_pictures, sql, write_csv, write_experiment
from ton_pipeline.project import recipes
from ton_pipeline.runtime.store.files import write_json

SMALL = {
    "image": {"min_pixels": 3136, "max_pixels": 4096},
    "thoughts": {"max_tokens": 30, "temperature": 0},
    "sft": {"steps": 1, "batch_size": 2, "max_tokens": 4096},
    "grpo": {"steps": 1, "prompts_per_step": 2, "generations": 4, "max_tokens": 28, "min_format_rate": 0},
    "evaluate": {"max_tokens": 6, "timed": 0},
}
SCENES = {"source": "scenes", "scenes": 8, "fractions": {"test": 0.3}}
WITH_VALIDATION = SCENES | {"scenes": 14, "fractions": {"test": 0.2, "validation": 0.3}}
GEOMETRY = {
    "source": "geometry3k",
    "path": str(DATA / "geometry3k"),
    "use": {"train": "validation", "test": "test"},
    "limit": {"train": 4, "test": 3},
}


@pytest.fixture
def scale_down(project, tiny):
    def write(recipe, dataset=None, arms=None, family="talking"):
        content = yaml.safe_load(recipes()[recipe].read_text())
        content |= {
            key: content.get(key, {}) | small for key, small in SMALL.items() if content.get(key, {}) is not None
        }
        content |= {"model": str(tiny(family)), "dataset": dataset or content["dataset"], "execution": {}}
        if arms:
            content["arms"] = {arm: content["arms"][arm] for arm in arms}
        write_experiment(project, content, recipe)
        return set(content.get("arms", ["ton"]))

    return write


def scored_arms(project):
    return {arm for (arm,) in sql(project, "select arm from skip_stats where \"checkpoint\" <> 'base' and n > 0")}


def draw_episodes(project):
    """The real episode where it is at hand, and drawn ones for each domain."""
    root = project.root / "data/android_in_the_zoo"
    parts = [("train", "general"), *(("test", d) for d in ("general", "google_apps", "install", "web_shopping"))]
    for part, domain in parts:
        folder, steps = root / part / domain / f"{domain}-{part}", []
        folder.mkdir(parents=True)
        for index, (kind, point) in enumerate([(4, "[0.2, 0.7]"), (10, "[-1.0, -1.0]")]):
            picture(f"{folder.name}{index}", (54, 108)).save(folder / f"{index}.png")
            step = {"step_id": index, "episode_length": 2, "instruction": "open it", "image_path": f"x/{index}.png"}
            step |= {"result_action_type": kind, "result_touch_yx": point, "result_lift_yx": point}
            steps.append(step | {"coat_action_think": "It is there.", "coat_action_desc": "tap it"})
        write_json(folder / f"{folder.name}.json", steps)
    for real in DATA.glob("android_in_the_zoo/train/*/*"):
        shutil.copytree(real, root / "train/general" / real.name)


@pytest.mark.parametrize(
    "recipe",
    ["smoke", "quickstart", *(pytest.param(each, marks=pytest.mark.slow) for each in ("clevr-cpu", "paper-clevr"))],
)
def test_counting(project, scale_down, recipe):
    arms = scale_down(recipe, WITH_VALIDATION if recipe == "quickstart" else SCENES)
    run(project, recipe)
    assert scored_arms(project) == arms | ({"always-think"} if recipe in ("quickstart", "clevr-cpu") else set())


@pytest.mark.slow
@pytest.mark.ci
def test_a_few_steps_of_smoke_on_the_real_smolvlm(project):
    smoke = yaml.safe_load(recipes()["smoke"].read_text())
    smoke["dataset"] |= {"task": "sums", "limit": {"train": 4, "test": 2}}  # these bring their thoughts
    smoke["sft"] |= {"steps": 4}  # each on the same four examples
    smoke["grpo"] |= {"steps": 1, "max_tokens": 24}
    smoke["evaluate"] = {"max_tokens": 24, "timed": 0, "checkpoints": ["grpo"]}
    write_experiment(project, smoke, "smoke")
    run(project, "smoke")
    losses = sql(project, "select loss from training_steps where stage = 'sft' order by step")
    assert losses[-1][0] < 0.8 * losses[0][0]
    assert sql(project, "select count(*) from rollouts") == [(8,)]
    assert scored_arms(project) == {"ton"}


@needs_data
def test_tabmwp(project, scale_down):
    dataset = yaml.safe_load(recipes()["tabmwp"].read_text())["dataset"]
    limit = {"train": 4, "validation": 2, "test": 2}
    arms = scale_down("tabmwp", dataset | {"path": str(DATA / "tabmwp"), "limit": limit})
    run(project, "tabmwp")
    assert scored_arms(project) == arms - {"base"} == {"routed", "always-think", "never-think"}


@needs_data
def test_word_problems(project, scale_down):
    dataset = {"source": "svamp", "path": str(DATA / "svamp"), "limit": {"train": 4, "validation": 2, "test": 2}}
    arms = scale_down("word-problems", dataset, ["routed"], "llama")
    run(project, "word-problems")
    assert scored_arms(project) == arms | {"always-think"}


def test_gsm8k_with_a_model_that_thinks(project, scale_down):
    (folder := project.root / "data/gsm8k").mkdir(parents=True)
    for split in ("train", "test"):
        problems = ({"question": f"What is {n} in the {split}?", "answer": f"It is {n}.\n#### {n}"} for n in range(3))
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, problems)))
    scale_down("paper-gsm8k", arms=["vanilla-grpo", "base"], family="qwen3")
    run(project, "paper-gsm8k")
    assert sql(
        project, "select distinct arm, mode from skip_stats where \"checkpoint\" = 'base' and arm = 'base' order by 2"
    ) == [("base", mode) for mode in ("auto", "skip", "think")]
    assert scored_arms(project) == {"vanilla-grpo"}


def test_every_routed_arm_trains_the_choice(project):
    for recipe in recipes():
        project.init(recipe)
    routed = [node for node in plan(project).all_nodes() if (node.arm, node.stage.name) == ("routed", "predictions")]
    assert len(routed) >= 6
    assert {list(node.parents.values())[-1].stage.name for node in routed} == {"choice"}


@pytest.mark.slow
def test_routing_and_sums(project, scale_down):
    arms = scale_down("routing", SCENES, ["always-think", "adaptive"])
    run(project, "routing")
    assert scored_arms(project) == arms
    scale_down("sums", SCENES | {"task": "sums"})
    run(project, "sums", stages=["dataset"])
    rows = sql(project, "select thought, answer, objects, question from examples where experiment = 'sums'")
    for thought, answer, objects, question in rows:
        digits = [int(digit) for digit in thought.split(".")[0].removeprefix("I see ").split(",")]
        assert (sum(digits), len(digits), question) == (int(answer), objects, rows[0][3])
        assert thought.endswith(f" {answer}.")


def test_navigation_and_table_3(project, scale_down, tiny):
    draw_episodes(project)
    scale_down("paper-aitz", arms=["ton", "all-thoughts"])
    run(project, "paper-aitz")
    found = sql(project, "select distinct split, domain, episodes from navigation_stats order by 2")
    assert found == [("test", "general", 1), *((name, name, 1) for name in ("google_apps", "install", "web_shopping"))]
    text = recipes()["paper-table3"].read_text().replace("Qwen/Qwen2.5-VL-7B-Instruct", str(tiny("talking")))
    write_experiment(project, text, "paper-table3")
    run(project, "paper-table3")
    assert sql(project, "select count(*), count(accuracy), count(grpo_minutes) from paper_table3") == [(32, 32, 16)]


@pytest.mark.slow
@needs_data
def test_geometry_and_table_2(project, scale_down, tiny):
    scale_down("paper-clevr", SCENES, ["ton", "vanilla-grpo"])
    arms = scale_down("paper-geoqa", GEOMETRY, ["ton", "vanilla-grpo"])
    run(project, "paper-geoqa")
    assert scored_arms(project) == {*arms, "always-think"}
    text = recipes()["paper-table2"].read_text().replace("Qwen/Qwen2.5-VL-7B-Instruct", str(tiny("talking")))
    write_experiment(project, text, "paper-table2")
    run(project, "paper-table2")
    columns = (
        "count(accuracy), count(accuracy_paper), count(accuracy_paper_train), count(grpo_minutes), count(final_tokens)"
    )
    assert sql(project, f"select {columns} from paper_table2") == [(9, 9, 6, 6, 9)]


def test_own_data_on_a_file_of_labels(project, scale_down):
    save_pictures(project.root / "data", 40)
    write_csv(project.root / "data/table.csv", [("image", "label"), *((f"{n}.png", "ab"[n % 2]) for n in range(40))])
    dataset = yaml.safe_load(recipes()["own-data"].read_text())["dataset"] | {
        "question": "Which?",
        "offer_labels": True,
    }
    arms = scale_down("own-data", dataset)
    run(project, "own-data")
    assert scored_arms(project) == arms == {"routed", "always-think", "never-think"}
