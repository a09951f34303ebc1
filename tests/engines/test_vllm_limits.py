"""Settings that vLLM refuses on a GPU are replaced, or refused before any training."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.helpers import ROOT, model_source, nodes, noisy_rewards, plan, run, sql, tiny_experiment, write_experiment
from ton_pipeline.engines import factory
from ton_pipeline.errors import TonError
from ton_pipeline.models import vllm_support
from ton_pipeline.packed.sequences import Generation

WITH_VLLM = {"vllm": {"python": sys.executable}}


@pytest.fixture
def starts(monkeypatch):
    """Stands in for vLLM on a T4. Lists each start's options, and the tensors of each folder that it was given."""
    found = []

    class Recording:
        log_probs = ()

        def __init__(self, prompter, python, options, gpus):
            self.prompter, self.options, self.given = prompter, options, []
            found.append(self)

        def use(self, folder):
            (file,) = folder.glob("*.safetensors")
            self.given.append({name: weight.clone() for name, weight in load_file(file).items()})

        def generate(self, requests, max_tokens, temperature):
            return [
                Generation((*r.forced, 40 + r.seed % 50), True, (-1.0,) * len(r.forced), self.log_probs)
                for r in requests
            ]

        sleep = wake = close = lambda self: None

    monkeypatch.setattr(factory, "VllmEngine", Recording)
    monkeypatch.setattr(vllm_support, "machine", SimpleNamespace(gpu_capabilities=lambda: (7.5,)))
    return found


def test_lora_in_float32_reaches_vllm_on_a_gpu_as_merged_weights(project, tiny, starts):
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"), sft=None, **WITH_VLLM)
    experiment["grpo"] |= {"generations": 4, "learning_rate": 0.01, "rewards": noisy_rewards(project)}
    write_experiment(project, experiment)
    run(project)
    assert [(each.options["dtype"], each.options.get("enable_lora")) for each in starts] == [("float32", None)] * 2
    name, published = "model.layers.0.mlp.up_proj.weight", load_file(tiny("qwen2_5_vl") / "model.safetensors")
    first, second = starts[0].given
    assert first.keys() == published.keys()
    assert first[name].equal(published[name])
    assert not second[name].equal(published[name])


def test_a_model_without_a_fast_path_samples_its_rollouts_on_vllm(project, tiny, starts):
    write_experiment(project, tiny_experiment(project, tiny("llava"), sft=None, **WITH_VLLM))
    run(project, stages=["dataset", "grpo"])
    assert [len(each.given) for each in starts] == [2]
    assert sql(project, "select engine from artifacts where stage = 'grpo'") == [("vllm",)]


def test_grpo_stops_where_vllm_is_sure_of_tokens_that_the_trainer_finds_unlikely(project, tiny, starts):
    factory.VllmEngine.log_probs = (-0.01,)
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), sft=None, **WITH_VLLM))
    with pytest.raises(TonError, match="does not run the model that is being trained"):
        run(project, stages=["dataset", "grpo"])


def test_linear_attention_in_float32_never_reaches_vllm(project, tiny):
    def engine(asked, precision):
        source = model_source(project, tiny("qwen3_5"), precision=precision)
        assert source.prompter
        source.params = SimpleNamespace(**dict(source.params), engine=asked)
        return source.engine

    assert (engine("vllm", "float32"), engine("vllm", "bfloat16")) == ("transformers", "vllm")
    with pytest.raises(TonError, match="need `precision: bfloat16`"):
        engine("server", "float32")


@pytest.mark.parametrize("section", ["thoughts", "grpo"])
@pytest.mark.parametrize(("temperature", "engine"), [(2, "vllm"), (2.5, "transformers"), (0.001, "transformers")])
def test_a_temperature_that_vllm_does_not_take_is_settled_when_planning(project, section, temperature, engine):
    experiment = tiny_experiment(project, "some/model", **WITH_VLLM)
    write_experiment(project, experiment | {section: {"temperature": temperature}})
    assert next(node for node in nodes(project) if node.stage.name == section).params.engine == engine
    write_experiment(project, experiment | {section: {"temperature": temperature, "engine": "vllm"}})
    assert (f"{section}.temperature is" in plan(project).broken.get("exp", "")) == (engine != "vllm")


def test_no_process_that_imports_the_package_takes_kernels_from_the_hub():
    script = "import ton_pipeline, transformers.integrations.hub_kernels as hub; assert not hub._kernels_enabled()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"USE_HUB_KERNELS": "1"}, check=True)


def test_the_documented_server_leaves_room_to_load_weights():
    command = re.search(r"vllm serve \S+/\S+(\\\n|.)*", (ROOT / "docs/scaling.md").read_text())[0]
    assert float(re.search(r"--gpu-memory-utilization ([\d.]+)", command)[1]) <= 0.85
