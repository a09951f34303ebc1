"""Loads checkpoints into vLLM's model classes, with no engine. It runs in vLLM's environment, as a script.

Its argument is a JSON file of cases, and it writes the faults of each into the same file.
"""

import json
import sys
import traceback
from pathlib import Path

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import ModelRegistry, _RegisteredModel
from vllm.utils.torch_utils import set_default_torch_dtype


def faults(case, meeting_point):
    for name in json.loads(Path(case["base"], "config.json").read_text())["architectures"]:
        # vLLM would otherwise start a process to inspect each class.
        ModelRegistry.models[name] = _RegisteredModel.from_model_cls(ModelRegistry.models[name].load_model_cls())
    config = EngineArgs(case["base"], dtype="bfloat16", max_model_len=512, enforce_eager=True).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{meeting_point}", 0, "gloo")
        destroy_model_parallel()  # a mixture of experts needs one more group
        initialize_model_parallel(1, 1)
        model = initialize_model(config)
        as_saved, as_sent = (loaded(model, config, case[name]) for name in ("saved", "sent"))
    found = [f"{name} is not loaded" for name, weight in as_saved.items() if weight.isnan().all()]
    found += [
        f"{name} differs" for name in as_saved if not as_saved[name].nan_to_num().equal(as_sent[name].nan_to_num())
    ]
    return found + [f"no layer takes {name}" for name in case["adapter"] if not has_layer(model, name)]


def loaded(model, config, folder):
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    config.model_config.model = folder
    model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def has_layer(model, tensor_name):
    """vLLM fuses layers, such as `q_proj` into `qkv_proj`, and passes over an adapter's tensor that fits none."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    parent, _, own = parse_fine_tuned_lora_name(tensor_name, mapper and mapper.get_rename_mapper())[0].rpartition(".")
    fused = [name for name, parts in model.packed_modules_mapping.items() if own in parts]
    return any(f"{parent}.{name}" in dict(model.named_modules()) for name in (own, *fused))


if __name__ == "__main__":
    file, results = Path(sys.argv[1]), {}
    for name, case in json.loads(file.read_text()).items():
        try:
            results[name] = faults(case, file.with_suffix(".ranks"))
        except Exception:
            results[name] = [traceback.format_exc(-4)]
    file.write_text(json.dumps(results))
