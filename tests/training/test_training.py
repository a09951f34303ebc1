import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from tests.helpers import (
    SKIP,
    artifact,
    job_of,
    model_source,
    noisy_rewards,
    run,
    sql,
    tiny_experiment,
    write_experiment,
)
from ton_pipeline.errors import TonError
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.forwards import temporary_forwards
from ton_pipeline.stages.inputs import model_of, training_run_of
from ton_pipeline.stages.sft import corpus_of
from ton_pipeline.training import loop
from ton_pipeline.training.grpo import run as grpo
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.step_log import StepLog
from ton_pipeline.training.weights import save_weights, trainable_model

BEFORE_SFT = ("dataset", "thoughts", "corpus")
LEARNS = {
    "sft": {"steps": 120, "batch_size": 2, "learning_rate": 0.01},
    "grpo": {
        "steps": 3,
        "prompts_per_step": 2,
        "generations": 8,
        "max_tokens": 60,
        "learning_rate": 0.001,
        "skip_reward": 1,
    },
    "evaluate": {"max_tokens": 60},
}


def sft_rows(project, events=None):
    run(project, stages=BEFORE_SFT)
    job = job_of(project, "sft", events)
    corpus = corpus_of(job, trained := training_run_of(job))
    rows, dropped = [(each.prompt, each.ids) for each in corpus.targets], [each.dropped for each in corpus.targets]
    return trained.source.prompter, rows, dropped, corpus.rejects


def test_labels_are_exactly_the_target_and_the_end_token_even_when_pad_is_eos(project, tiny):
    model = shutil.copytree(tiny("qwen2_5_vl"), project.root / "model")
    file = model / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token": "<|im_end|>"}))
    write_experiment(project, tiny_experiment(project, model))
    prompter, rows, dropped, _ = sft_rows(project)
    assert prompter.tokenizer.pad_token_id == prompter.tokenizer.eos_token_id
    assert set(dropped) == {True, False}
    source = model_of(job_of(project, "sft"))
    weights = source.load()
    for (_, target), skip, scored in zip(rows, dropped, source.packed(weights).log_probs(weights, rows), strict=True):
        forms = [f"{SKIP if skip else f'<think>I see {n}.</think>'}<answer>{n}</answer><|im_end|>" for n in range(3)]
        assert prompter.tokenizer.decode(target) in forms
        assert len(scored) == len(target)
        assert (scored < 0).all()


def test_a_large_image_and_a_long_thought_lose_nothing(project, tiny):
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"), corpus={"dropout": 0})
    experiment["image"] = {"min_pixels": 840**2, "max_pixels": 840**2 + 60_000}
    write_experiment(project, experiment)
    prompter, rows, _, rejects = sft_rows(project)
    assert not rejects
    assert all(len(prompt.ids) + len(target) > 1024 for prompt, target in rows)
    assert all(prompter.tokenizer.decode(target).endswith("</answer><|im_end|>") for _, target in rows)


def test_an_overlong_example_is_rejected_and_counted(project, tiny):
    write_experiment(
        project,
        tiny_experiment(project, tiny("qwen2_5_vl"), corpus={"dropout": 0}, sft={"steps": 1, "max_tokens": 400}),
    )
    table, events = project.root / "data" / "t.csv", []
    table.write_text(table.read_text().replace("I see 0.", "Long. " * 100, 1))
    run(project, stages=(*BEFORE_SFT, "sft"), events=events)
    assert sql(project, "select stage, reason like '%over the limit of 400' from rejects") == [("sft", True)]
    assert any("1 of 9 examples are over 400 tokens" in event.text for event in events)


def test_every_stage_sees_the_same_prompt_ids(project, tiny, monkeypatch):
    write_experiment(
        project,
        tiny_experiment(project, tiny("qwen2_5_vl"), evaluate={"splits": ["train"], "max_tokens": 4, "direct": False}),
    )
    build, seen = Prompter.prompt, {}

    def spy(self, example, wording):
        prompt = build(self, example, wording)
        seen[stage].add((example.example_id, prompt.ids))
        return prompt

    run(project, stages=BEFORE_SFT)
    monkeypatch.setattr(Prompter, "prompt", spy)
    for stage in ("sft", "grpo", "predictions"):
        seen[stage] = set()
        run(project, stages=[stage])
    assert set() < seen["grpo"] <= seen["sft"] == seen["predictions"]


def test_grpo_refuses_an_sft_model_without_the_format(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("qwen2_5_vl"), grpo={"prompts_per_step": 2}))
    with pytest.raises(TonError, match="well-formed on 0%"):
        run(project)


def test_grpo_refuses_more_prompts_a_step_than_there_are(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("qwen2_5_vl"), sft=None, grpo={"prompts_per_step": 10}))
    with pytest.raises(TonError, match="only 9 training examples"):
        run(project)


def test_grpo_continues_the_sft_adapter_with_it_as_the_reference(project, tiny):
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"))
    experiment["sft"] |= {"learning_rate": 0.01}
    experiment["grpo"] |= {"learning_rate": 0.001, "rewards": noisy_rewards(project)}
    write_experiment(project, experiment)
    run(project)
    source, ids = model_of(job_of(project, "grpo")), torch.arange(20)[None]
    start = trainable_model(source, "sft", Tuning(), 0)(input_ids=ids).logits
    assert torch.allclose(start, source.load("sft")(input_ids=ids).logits, atol=1e-4)
    assert not torch.allclose(start, source.load("base")(input_ids=ids).logits, atol=1e-2)
    first, *_, last = (kl for (kl,) in sql(project, "select kl from training_steps where stage = 'grpo' order by step"))
    assert first == pytest.approx(0, abs=1e-7)
    assert last > 1e-6
    before, after = (
        load_file(artifact(project, s).folder / "model/adapter_model.safetensors") for s in ("sft", "grpo")
    )
    assert before.keys() == after.keys()
    assert all("language_model" in name and not torch.equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_the_skip_bonus_raises_the_skip_rate(project, tiny):
    bonus = LEARNS["grpo"] | {"steps": 12, "beta": 0, "skip_bonus": 1, "skip_reward": 1, "learning_rate": 0.0005}
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"), **LEARNS | {"grpo": bonus}, tuning={"method": "full"})
    write_experiment(project, experiment | {"corpus": {"dropout": 0.3}})
    run(project)
    rates = [
        rate for (rate,) in sql(project, "select skip_rate from training_steps where stage = 'grpo' order by step")
    ]
    assert sum(rates[-3:]) / 3 > sum(rates[:3]) / 3 + 0.1
    modes = dict(sql(project, "select mode, skip_rate from skip_stats where \"checkpoint\" = 'grpo'"))
    assert (modes["think"], modes["skip"]) == (0, 1)


def test_groups_without_reward_spread_bring_a_warning(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("qwen2_5_vl"), sft=None))
    run(project, stages=("dataset", "grpo"), events=(events := []))
    assert any("no reward spread" in event.text for event in events)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("smolvlm", {}),
        ("qwen3_vl", {"tuning": {"method": "full", "vision": True}}),
        ("qwen2_5_vl", {"tuning": {"method": "full"}, "precision": "bfloat16"}),
        ("qwen2_5_vl", {"precision": "bfloat16"}),
        ("llava", {}),
        ("llava", {"tuning": {"method": "full"}}),
    ],
)
def test_every_stage_runs(project, tiny, family, overrides):
    write_experiment(project, tiny_experiment(project, tiny(family), **overrides))
    run(project, events=(events := []))
    assert sql(project, "select count(*), min(n), max(n) from skip_stats") == [(10, 3, 3)]
    assert sql(project, "select count(*) from rollouts") == [(8,)]
    assert any("no fast path" in event.text for event in events) == (family == "llava")


def test_the_schedule_shows_every_example_once_an_epoch():
    order = loop.schedule(10, 5, 4, seed=0)
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]


def test_trainer_options_and_trackers_pass_through(project, tiny, monkeypatch):
    logged = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append((args.run_name, args.weight_decay, logs.get("learning_rate"), "skip_rate" in logs))

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "wandb", Tracker)
    experiment = tiny_experiment(project, tiny("smolvlm"), report_to=["wandb"])
    experiment["sft"] |= {"learning_rate": 0.01, "trl": {"weight_decay": 0.25, "lr_scheduler_type": "constant"}}
    write_experiment(project, experiment)
    run(project, stages=(*BEFORE_SFT, "sft"))
    assert logged[:2] == [("exp/ton/sft", 0.25, 0.01, True)] * 2


@pytest.mark.parametrize(
    ("rates", "warning"),
    [
        ((0.5, 0.45), None),
        ((0, 0.45), None),
        ((0.5, 0), "no longer chooses"),
        ((0.5, 1), "no longer chooses"),
        ((0, 0), "skipped 0% of the time from GRPO's first step"),
        ((1, 1), "skipped 100% of the time from GRPO's first step"),
    ],
)
def test_a_skip_rate_at_either_extreme_brings_a_warning(rates, warning):
    step = {"format_rate": 1, "flat_group_rate": 0, "reward": 2, "accuracy": 1, "mean_tokens": 9}
    grpo._metrics([step | {"skip_rate": rate} for rate in rates], (warnings := []).append, should_choose=True)
    assert [warning in text for text in warnings] == [True] * bool(warning)


def test_handing_an_adapter_to_an_engine_never_changes_bfloat16_base_weights(project, tiny):
    source = model_source(project, tiny("qwen2_5_vl"), precision="bfloat16")
    model = trainable_model(source, "base", Tuning(), 0)
    for weight in model.parameters():
        weight.data += 0.01 * weight.requires_grad
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    backend = source.packed(model).backend
    for _ in range(100):
        with torch.no_grad(), temporary_forwards(backend.decoding_forwards(999)):
            model(input_ids=torch.arange(3)[None])
    save_weights(model, project.root / "sent")
    assert all(torch.equal(weight, model.state_dict()[name]) for name, weight in before.items())


@pytest.mark.parametrize("value", ["float('nan')", "float('inf')", "None"])
def test_a_reward_that_is_no_finite_number_stops_at_its_step(project, finished, value):
    (project.root / "own.py").write_text(
        f"calls = []\ndef odd(completion, example):\n    calls.append(1)\n    return {value} if len(calls) > 4 else 0\n"
    )
    finished["grpo"] |= {"rewards": ["own.py:odd"]}
    write_experiment(project, finished | {"execution": {"checkpoint_seconds": 0}})
    with pytest.raises(TonError, match=r"At step 2, the reward `own.py:odd` gave (nan|inf|None) for example"):
        run(project)
    assert [torch.load(file)["step"] for file in project.cache.glob("checkpoints/*.pt")] == [1]


def test_weights_that_the_last_step_ruins_are_never_stored(project, finished, monkeypatch):
    def ruin(self, args, state, control, model, **_):
        if state.global_step == 2:
            next(weight for weight in model.parameters() if weight.requires_grad).data[0] = torch.nan

    monkeypatch.setattr(StepLog, "on_step_end", ruin)
    write_experiment(project, finished | {"seeds": [1], "execution": {"checkpoint_seconds": 0}})
    with pytest.raises(TonError, match="The weights are not finite at step 2"):
        run(project)
    (saved,) = map(torch.load, project.cache.glob("checkpoints/*.pt"))
    assert saved["step"] == 1 and all(weight.isfinite().all() for weight in saved["weights"].values())
    assert artifact(project, "sft") is None
