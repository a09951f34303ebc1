import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from transformers import AutoConfig, Qwen2Config

from tests.helpers import DATA, needs_data, nodes, run, sql, tiny_experiment, write_experiment
from ton_pipeline import machine
from ton_pipeline.capacity import shapes
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.cli.estimate import show_estimate
from ton_pipeline.errors import TonError
from ton_pipeline.gpu_check.workload import REAL, random_model
from ton_pipeline.models.loading import device
from ton_pipeline.project import recipes
from ton_pipeline.training.grpo import run as grpo


def with_grpo(recipe):
    """A recipe, with the GRPO that it offers in a comment if it has none."""
    return yaml.safe_load(recipes()[recipe].read_text().replace("\ngrpo: null", "").replace("# grpo: {", "grpo: {"))


@pytest.fixture(scope="module")
def qwen_3b(tmp_path_factory):
    """A configuration, and no weights."""
    random_model(REAL, torch.device("meta"), torch.bfloat16).config.save_pretrained(
        folder := tmp_path_factory.mktemp("3b")
    )
    dataset = {"source": "table", "path": "absent.csv"}
    return {"model": str(folder), "dataset": dataset, "tuning": {"method": "full"}, "report": {"baseline": False}}


@pytest.fixture
def estimate(project, capsys):
    def of(experiment, gigabytes, gpus=None):
        write_experiment(project, experiment)
        show_estimate(project, "exp", gigabytes, gpus, as_json=True)
        out, advice = capsys.readouterr()
        return json.loads(out), advice

    return of


@pytest.fixture
def card(monkeypatch):
    def install(mebibytes):
        replies = {"compute_cap": ("9.0",), "memory.total": (str(mebibytes),), "uuid": ("GPU-a",)}
        monkeypatch.setattr(machine, "_ask_the_driver", replies.get)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@needs_data
@pytest.mark.parametrize(
    ("recipe", "model", "gigabytes", "gpus"),
    [
        ("own-data", "qwen3-vl-4b", 24, 1),
        *((f"paper-{name}", "qwen2.5-vl-3b", 80, 8) for name in ("aitz", "clevr", "geoqa")),
    ],
)
def test_each_gpu_recipe_fits_the_cards_that_it_names(estimate, recipe, model, gigabytes, gpus):
    experiment = with_grpo(recipe) | {"model": str(DATA / "model_configs" / model)}
    rows, _ = estimate(experiment, gigabytes, gpus)
    assert {row["fits"] for row in rows} == {True}
    assert {"thoughts", "sft", "grpo", "predictions"} <= {row["stage"] for row in rows}
    assert not all(row["fits"] for row in estimate(experiment, 16, 1)[0])


@needs_data
@pytest.mark.parametrize(
    ("model", "billions"), [("qwen3.5-0.8b", 0.85), ("qwen3-4b", 4.02), ("gemma-3-4b", 4.3), ("gemma-4-e2b", 5.1)]
)
def test_every_family_has_an_estimate(estimate, model, billions):
    rows, _ = estimate({"model": str(DATA / "model_configs" / model), "dataset": {"source": "scenes"}}, 80, 1)
    sft = next(row for row in rows if row["stage"] == "sft")
    assert sft["parts"]["weights"] == pytest.approx(2 * billions, rel=0.04)


@pytest.mark.parametrize(
    ("model_type", "billions"),
    [("smollm3", 3.08), ("mistral", 7.24), ("phi3", 3.82), ("mixtral", 46.7), ("llava", 7.06)],
)
def test_any_decoder_has_an_estimate(estimate, tmp_path, model_type, billions):
    """transformers' default sizes are those of a published model."""
    AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    rows, _ = estimate({"model": "model", "dataset": {"source": "scenes"}}, 80, 1)
    by_stage = {row["stage"]: row for row in rows}
    assert by_stage["sft"]["parts"]["weights"] == pytest.approx(2 * billions, rel=0.04)
    assert by_stage["grpo"]["fits"] == (billions < 40)


def test_the_sizes_from_a_configuration_are_those_of_the_family(monkeypatch):
    config = Qwen2Config(hidden_size=512, intermediate_size=1024, num_hidden_layers=3, num_key_value_heads=4)
    known = shapes.shape_of(config)
    monkeypatch.setattr(shapes, "family_of", lambda _: None)
    found = shapes.shape_of(config)
    assert replace(found.text, widest=1024) == known.text
    assert found.layer_parameters == known.layer_parameters + 512  # with the last norm
    for size in ("cached", "vocabulary", "parameters", "vision_parameters", "lora_parameters"):
        assert getattr(found, size) == getattr(known, size)


def test_a_model_that_thinks_gets_no_trained_baseline_before_its_first_run(estimate, tiny):
    rows, _ = estimate({"model": str(tiny("qwen3")), "dataset": {"source": "scenes"}}, 80, 1)
    assert {(row["arm"], row["stage"]) for row in rows if row["arm"] not in (None, "ton")} == {
        ("original", "predictions")
    }


@needs_data
def test_own_data_fits_24_gb_with_the_long_thoughts_of_a_thinking_model(estimate):
    experiment = with_grpo("own-data") | {"model": str(DATA / "model_configs/qwen3-vl-4b")}
    experiment |= {key: experiment.get(key, {}) | {"max_tokens": 1536} for key in ("thoughts", "grpo", "evaluate")}
    del experiment["arms"]["always-think"], experiment["arms"]["never-think"]
    experiment["report"] = {"baseline": False}  # such a model is its own baseline, which is not trained
    assert {row["fits"] for row in estimate(experiment, 24, 1)[0]} == {True}


def test_paper_gsm8k_fits_its_cards(estimate, tmp_path):
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
    Qwen2Config(**sizes, num_attention_heads=12, num_key_value_heads=2).save_pretrained(tmp_path / "r1")
    experiment = yaml.safe_load(recipes()["paper-gsm8k"].read_text()) | {"model": str(tmp_path / "r1")}
    assert {row["fits"] for row in estimate(experiment, 80, 8)[0]} == {True}


@needs_data
def test_with_four_bits_own_data_fits_16_gb(estimate):
    experiment = with_grpo("own-data") | {"model": str(DATA / "model_configs/qwen3-vl-4b")}
    assert "`tuning.bits: 4`" in estimate(experiment | {"grpo": {"engine": "transformers"}}, 12, 1)[1]
    experiment["tuning"]["bits"] = 4
    assert {row["fits"] for row in estimate(experiment, 16, 1)[0]} == {True}


def test_a_smaller_batch_is_advised_before_shorter_thoughts(project, qwen_3b, monkeypatch):
    monkeypatch.setattr(machine, "_ask_the_driver", lambda field: ())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=24e9))
    untrained = {"precision": "bfloat16", "sft": None, "grpo": None, "choice": {}, "evaluate": {"max_tokens": 2048}}
    write_experiment(project, qwen_3b | untrained)
    advice = [text for text in preflight(project, nodes(project)) if "would fit" in text]
    assert set(re.findall(r"exp/ton/(\w+) needs", " ".join(advice))) == {"gains", "predictions"}
    assert all("It would fit with `evaluate.batch_size: " in text and "max_tokens" not in text for text in advice)


def test_a_run_on_a_cpu_is_refused_what_its_memory_could_not_hold(project, qwen_3b, monkeypatch):
    monkeypatch.setattr(machine, "_ask_the_driver", lambda field: ())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32e9))
    write_experiment(project, qwen_3b | {"precision": "float32"})
    with pytest.raises(TonError, match=r"of 32 are usable. It would fit with .*`tuning.method: lora`"):
        preflight(project, nodes(project))


@pytest.mark.parametrize(
    ("gigabytes", "gpus", "expected"),
    [(40, 4, {"execution.devices": 4, "execution.strategy": "fsdp"}), (24, 1, {"tuning.method": "lora"})],
)
def test_the_keys_that_it_names_make_a_stage_fit(estimate, qwen_3b, gigabytes, gpus, expected):
    rows, advice = estimate(qwen_3b, gigabytes, gpus)
    assert [row["stage"] for row in rows if not row["fits"]] == ["sft", "grpo"]
    assert yaml.safe_load("\n".join(re.findall("`(.*?)`", advice))) == expected
    edited = json.loads(json.dumps(qwen_3b))
    for name, value in expected.items():
        section, key = name.split(".")
        edited.setdefault(section, {})[key] = value
    assert all(row["fits"] for row in estimate(edited, gigabytes, gpus)[0])


def test_a_micro_batch_grows_with_the_card_unless_it_is_set(estimate, qwen_3b):
    def micro_batch(gigabytes, **sft):
        rows, _ = estimate(qwen_3b | {"tuning": {"method": "lora"}, "sft": sft}, gigabytes)
        return next(row["micro_batch"] for row in rows if row["stage"] == "sft")

    assert micro_batch(13) < micro_batch(16) < micro_batch(80) == 16
    assert micro_batch(80, examples_per_pass=2) == 2


def test_a_run_refuses_what_no_data_could_fit_and_warns_of_the_rest(project, qwen_3b, card, monkeypatch):
    card(24_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    write_experiment(project, qwen_3b)
    with pytest.raises(TonError, match=r"exp/ton/sft needs about 4\d\.\d GB.*It would fit with `tuning.method: lora`"):
        preflight(project, nodes(project))
    lora = qwen_3b | {"tuning": {"method": "lora"}}
    write_experiment(project, lora | {"grpo": {"max_tokens": 7000, "generations": 16}})
    assert any("as long as the limits allow, exp/ton/grpo" in line for line in preflight(project, nodes(project)))
    write_experiment(project, lora | {"seeds": [0, 1, 2]})
    with pytest.raises(TonError, match="for models and checkpoints"):
        preflight(project, nodes(project))


def test_a_gpu_that_torch_cannot_use_is_an_error(card, monkeypatch):
    card(24_000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TonError, match=r"a GPU that torch .* cannot use"):
        device()


def test_on_a_gpu_a_stage_takes_the_micro_batch_that_fits(project, tiny, monkeypatch):
    sizes, config = [], grpo.grpo_config
    monkeypatch.setattr("ton_pipeline.training.run.gpu_bytes", lambda: 80e9)
    monkeypatch.setattr(
        grpo, "grpo_config", lambda own, shared: sizes.append(own.prompts_per_pass) or config(own, shared)
    )
    arms = {"free": {}, "set": {"grpo": {"prompts_per_pass": 1, "steps": 1}}}
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), arms=arms, report={"baseline": False}))
    run(project, stages=["dataset", "thoughts", "corpus", "sft", "grpo"])
    assert sizes == [2, 1]
    assert sql(project, "select count(*) from rollouts") == [(12,)]
