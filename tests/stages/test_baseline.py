import json
import random
import shutil
import string
import subprocess
import sys

import pytest

from tests.helpers import nodes, plan, run, sql, tiny_experiment, ton, write_experiment
from ton_pipeline.cli.export import export_arm, show_report
from ton_pipeline.cli.summary import summary
from ton_pipeline.errors import TonError
from ton_pipeline.models.thinking import pin_thinking, pinned_thinking
from ton_pipeline.runtime.experiment.settings import Settings
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.stages.baseline import refuse_a_wrong_baseline, with_pinned_baseline

ROUTED = {"grpo": {"think_price": 0.1}, "choice": {}}
ALL_THOUGHTS = {"corpus": {"dropout": 0}}


def planned(project, **keys):
    """The baseline, and each arm's nodes by stage. Of several seeds, the last."""
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes"}, **keys})
    arms = {}
    for node in nodes(project):
        if node.arm:
            arms.setdefault(node.arm, {})[node.stage.name] = node
    return plan(project).reports["exp"].baseline, arms


def test_the_added_arm_is_the_judged_one_trained_on_all_its_thoughts(project):
    routed = ROUTED | {"seeds": [3, 4], "sft": {"steps": 7}, "evaluate": {"splits": ["test"], "max_tokens": 99}}
    baseline, arms = planned(project, arms={"other": {}, "routed": routed}, report={"arm": "routed"})
    added = arms["always-think"]
    assert (baseline, list(added)) == ("always-think", ["corpus", "sft", "grpo", "predictions", "scores"])
    assert [node.seed for node in nodes(project) if node.arm == baseline and node.stage.name == "sft"] == [3, 4]
    assert added["sft"].code_version == arms["routed"]["sft"].code_version

    evaluate = {"checkpoints": ["grpo"], "modes": ["auto"], "direct": False} | routed["evaluate"]
    by_hand = ALL_THOUGHTS | {"seeds": [3, 4], "sft": {"steps": 7}, "evaluate": evaluate}
    assert planned(project, **by_hand)[1]["ton"]["scores"].code_version == added["scores"].code_version


@pytest.mark.parametrize(
    ("keys", "stages", "checkpoint"),
    [
        ({"corpus": {"adaptive": True}, "grpo": {"skip_bonus": 0.2}}, ["corpus", "sft", "grpo"], "grpo"),
        ({"sft": None, "grpo": {"skip_reward": 1}}, ["grpo"], "grpo"),
        ({"evaluate": {"checkpoints": ["sft"]}}, ["corpus", "sft"], "sft"),
        ({"grpo": None, "choice": {}}, ["corpus", "sft"], "sft"),
        ({"sft": None, "grpo": None, "choice": {}}, [], "base"),
    ],
)
def test_it_is_trained_as_far_as_the_judged_checkpoint_with_no_reward_for_a_skip(project, keys, stages, checkpoint):
    added = planned(project, **keys)[1]["always-think"]
    assert list(added) == [*stages, "predictions", "scores"]
    assert added["predictions"].params.evaluate.checkpoints == [checkpoint]
    assert "grpo" not in added or added["grpo"].params.grpo.skip_bonus == added["grpo"].params.grpo.skip_reward == 0


@pytest.mark.parametrize(
    ("own", "baseline"),
    [
        ({"full": ALL_THOUGHTS | {"evaluate": {"modes": ["auto"], "timed": 0}}}, "full"),
        ({"full": ALL_THOUGHTS | {"sft": {"steps": 1}}}, "always-think"),
        ({"full": ALL_THOUGHTS | {"grpo": {"token_budget": 9}}}, "always-think"),
        ({"full": ALL_THOUGHTS | {"evaluate": {"checkpoints": ["sft"]}}}, "always-think"),
        ({"full": ALL_THOUGHTS | {"evaluate": {"max_tokens": 9}}}, "always-think"),
        ({"full": ALL_THOUGHTS | {"evaluate": {"modes": ["skip"]}}}, "always-think"),
        ({"always-think": {"corpus": {"dropout": 0.1}}}, "always-think-2"),
    ],
)
def test_an_arm_of_the_file_serves_only_if_it_is_that_model_and_is_evaluated_alike(project, own, baseline):
    found, arms = planned(project, arms={"routed": ROUTED, **own})
    assert (found, set(arms)) == (baseline, {"routed", baseline, *own})


@pytest.mark.parametrize(
    "keys",
    [
        {"report": {"baseline": False}},
        {"report": {"baseline": "ton"}},
        {"report": {"baseline": "twin"}, "arms": {"ton": {}, "twin": {"evaluate": {"max_tokens": 9}}}},
        ALL_THOUGHTS,
        {"sft": None},
        {"evaluate": {"checkpoints": ["base"]}},
    ],
)
def test_there_is_none_where_it_is_turned_off_or_would_be_the_judged_model(project, keys):
    baseline, arms = planned(project, **keys)
    assert (baseline, list(arms)) == (False, list(keys.get("arms", ["ton"])))


def test_a_part_that_picks_arms_keeps_the_baseline_turned_off(project):
    planned(project, report={"baseline": False})
    write_experiment(project, {"parts": {"a": {"extends": "exp", "arms": ["ton"]}}}, "whole")
    assert plan(project).reports["whole-a"].baseline is False


def test_a_model_that_thinks_is_judged_against_itself_untouched(project, tiny):
    folder = shutil.copytree(tiny("qwen3"), project.root / "model")
    assert planned(project, model="model", seeds=[1, 2])[0] == "always-think"  # it has not been looked at
    too_early = plan(project)
    with pytest.raises(TonError, match="planned before its model's chat template"):
        refuse_a_wrong_baseline(too_early, "exp")
    assert with_pinned_baseline(too_early, "exp").reports["exp"].baseline == "original"
    refuse_a_wrong_baseline(plan(project), "exp")

    added = [node for node in nodes(project) if node.arm not in (None, "ton")]
    assert [node.asset for node in added] == [
        f"exp/original/seed-{seed}/{stage}" for seed in (1, 2) for stage in ("predictions", "scores")
    ]
    assert (added[0].params.evaluate.checkpoints, added[0].params.evaluate.modes) == (["base"], ["auto"])
    assert planned(project, model="model", arms={"ton": {}, "today": {"sft": None, "grpo": None}})[0] == "today"
    other_draws = {"ton": {}, "today": {"sft": None, "grpo": None, "seeds": [5]}}
    assert planned(project, model="model", arms=other_draws)[0] == "original"
    assert planned(project, model="model", prompt={"thinks": False})[0] == "always-think"

    (folder / "chat_template.jinja").write_bytes((tiny("llama") / "chat_template.jinja").read_bytes())
    assert pinned_thinking(project, "model", None) is None


def test_think_tags_in_the_vocabulary_do_not_make_a_model_think(project, tiny):
    pin_thinking(project, Settings(model=(model := str(tiny("qwen3_vl_instruct")))))
    assert pinned_thinking(project, model, None) is False


WITHOUT_TORCH = """
import sys
from pathlib import Path
from ton_pipeline.project import Project
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import with_pinned_baseline

plan = plan_project(Project(Path.cwd()), STAGES)
print(*(with_pinned_baseline(plan, name).reports[name].baseline for name in ("exp", "plain")))
print(*{"torch", "transformers", "huggingface_hub"} & set(sys.modules))
"""


def test_torch_is_not_loaded_for_a_pinned_model_nor_for_one_without_a_think_tag(project, tiny):
    pin_thinking(project, Settings(model=(thinker := str(tiny("qwen3")))))
    planned(project, model=thinker)
    write_experiment(project, {"model": str(tiny("llama")), "dataset": {"source": "scenes"}}, "plain")
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], cwd=project.root, text=True)
    assert printed.split() == ["original", "always-think"]


@pytest.mark.slow
def test_the_first_run_of_a_model_that_thinks_takes_the_right_baseline(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("qwen3_vl_thinking"), report={}))
    printed = ton(project, "run", "exp", "--arm", "original").stdout
    assert sql(project, "select distinct arm, checkpoint, mode from predictions") == [("original", "base", "auto")]
    assert "no results of ton yet" in printed and printed.endswith("ton run exp --arm ton\n")


def write_rows_that_mislead(project):
    """Half of the training rows teach the answer 0, which is right for only a quarter of the test rows.

    With their thought, those rows are over 210 tokens. A model that leaves them out learns an answer that is right.
    """
    rng = random.Random(0)
    right = ["1", "2", "3", "4"]
    rows = [{"answer": "0", "thought": "Hm, I do not know this one.", "split": "train"}] * 100
    rows += [{"answer": gold, "thought": f"{gold}!", "split": "train"} for gold in right] * 25
    rows += [{"answer": right, "split": "test"}] * 30 + [{"answer": ["0", *right], "split": "test"}] * 10
    lines = (json.dumps({"question": "".join(rng.choices(string.ascii_lowercase, k=6)), **row}) for row in rows)
    (project.root / "t.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("arms", "named"),
    [
        ({"ton": {"corpus": {"dropout": 1}}}, {}),
        (
            {"ton": {"corpus": {"dropout": 0.7}, "sft": {"max_tokens": 999}}, "always-think": ALL_THOUGHTS},
            {"baseline": "always-think"},
        ),
    ],
    ids=["default baseline", "named baseline"],
)
def test_an_arm_as_good_as_itself_forced_to_think_but_worse_than_the_baseline_is_not_to_be_shipped(
    project, tiny, capsys, arms, named
):
    write_rows_that_mislead(project)
    experiment = {
        "model": str(tiny("llama")),
        "precision": "float32",
        "dataset": {"path": "t.jsonl", "kind": "text"},
        "tuning": {"method": "full"},
        "sft": {"steps": 120, "batch_size": 8, "learning_rate": 0.01, "max_tokens": 210},
        "grpo": None,
        "evaluate": {"max_tokens": 72, "timed": 0, "checkpoints": ["sft"]},
        "report": {"margin": 0.15, **named},
        "arms": arms,
    }
    write_experiment(project, experiment)
    run(project)
    own = "select baseline_arm, baseline_mode, verdict, is_headline from verdicts where arm = 'ton' and mode = 'auto'"
    assert sql(project, f"{own} and (is_headline or baseline_arm = arm and baseline_mode = 'think') order by all") == [
        ("always-think", "auto", "fail", True),
        ("ton", "think", "pass", False),
    ]
    if named:  # against itself, this arm keeps all its accuracy on far fewer tokens
        choosing, thinking = sql(
            project, "select accuracy, mean_tokens from arm_stats where arm = 'ton' and mode <> 'skip' order by mode"
        )
        assert choosing[0] == thinking[0] == 0.25 and choosing[1] < 0.7 * thinking[1]

    show_report(project, "exp")
    export_arm(project, "exp", project.root / "out", None, None)
    said, page = " ".join(summary(Inventory(plan(project)), "exp")), project.report("exp").read_text()
    for text in (said, page, capsys.readouterr().out):
        assert "Do not ship it: it loses too much accuracy" in text and "Ship it" not in text
    for text in (said, page, (project.root / "out/README.md").read_text()):
        assert "the same model trained always to think" in text and "Even forced to think, ton is" in text
