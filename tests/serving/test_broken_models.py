"""A folder that is not a whole model is refused with what it is."""

import os
import shutil

import pytest
from transformers import AutoModelForCausalLM

from tests.helpers import model_source, run, tiny_experiment, write_experiment
from ton_pipeline import Model, TonError
from ton_pipeline.runtime.store.files import write_json


@pytest.mark.parametrize("with_config", [True, False])
def test_an_adapter_is_named_as_one(project, tiny, with_config):
    folder = shutil.copytree(tiny("smolvlm"), project.root / "model")
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"base_model_name_or_path": "some/base"})
    if not with_config:
        (folder / "config.json").unlink()
    write_experiment(project, tiny_experiment(project, "model"))
    with pytest.raises(TonError, match=r"^model: `model` is an adapter for `some/base`.*`merge_and_unload`"):
        run(project)


def test_missing_and_damaged_weights_are_named(project, tiny):
    folder = shutil.copytree(tiny("llama"), project.root / "model")
    weights = folder / "model.safetensors"
    size = weights.stat().st_size

    def refused(cause):
        with pytest.raises(TonError, match=cause):
            model_source(project, folder).load()

    os.truncate(weights, size - 1)
    refused("damaged file, model.safetensors")
    weights.unlink()
    refused("has a config.json and no weights")
    AutoModelForCausalLM.from_pretrained(tiny("llama")).save_pretrained(folder, max_shard_size=size // 2)
    model_source(project, folder).load()
    (shard := max(folder.glob("*.safetensors"))).unlink()
    refused(f"damaged file, {shard.name}")


def test_an_export_that_was_copied_in_part_is_refused(exported, tmp_path):
    folder = shutil.copytree(exported("one")[1], tmp_path / "copy")
    os.truncate(folder / "model.safetensors", 1000)
    with pytest.raises(TonError, match=r"The export .* damaged file, model\.safetensors"):
        Model(folder)
