import pytest
import torch

from tests.helpers import artifact, example, job_of, nodes, noisy_rewards, run, sql, tiny_experiment, write_experiment
from ton_pipeline import machine
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.errors import TonError
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Request
from ton_pipeline.stages.inputs import model_of


def test_what_is_evaluated_is_what_was_trained_in_four_bits(project, tiny):
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"), tuning={"bits": 4})
    experiment["sft"]["learning_rate"] = 0.01
    experiment["grpo"]["rewards"] = noisy_rewards(project)
    write_experiment(project, experiment | {"evaluate": {"max_tokens": 8, "timed": 0, "checkpoints": ["grpo"]}})
    run(project)
    assert sql(project, "select count(*) > 0 from predictions") == [(True,)]
    assert artifact(project, "grpo").parameters["tuning"]["bits"] == 4

    source = model_of(job_of(project, "predictions"))
    rows = [(source.prompter.prompt(example(project.root, 0), think_prompt), source.prompter.target("One, two."))]
    trained, merged = source.load("grpo", trainable=True, in_four_bits=True), source.load("grpo")
    assert {weight.dtype for name, weight in trained.named_parameters() if "base_layer.weight" in name} == {torch.uint8}
    source.checkpoints["grpo"] = type(saved := source.checkpoints["grpo"])(saved.folder, saved.content, False)
    with torch.no_grad():
        models = trained, merged, source.load("grpo")
        right, found, unrounded = (source.packed(model).log_probs(model, rows)[0] for model in models)
    assert torch.allclose(found, right, atol=1e-3)
    assert not torch.allclose(unrounded, right, atol=0.03)
    request = Request(rows[0][0], forced=rows[0][1])
    (decoded,) = PackedDecoder(source.packed(trained.eval())).generate([request], 32, 0)
    assert decoded.forced_log_probs == pytest.approx(right.tolist(), abs=0.02)  # an engine has no image token


def test_four_bits_without_their_library_are_refused_before_any_work(project, tiny, monkeypatch):
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), tuning={"bits": 4}))
    monkeypatch.setattr(machine, "has", lambda package: False)
    with pytest.raises(TonError, match="--extra 4bit"):
        preflight(project, nodes(project))
