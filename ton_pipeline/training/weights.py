"""A model in training: making it, sharding it and saving it."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import set_seed

from ton_pipeline.models import token_rows
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.training import ranks
from ton_pipeline.training.settings import Tuning


def trainable_model(source: ModelSource, checkpoint: str, tuning: Tuning, seed: int) -> Any:
    """An adapter is float32. Whole weights have the job's precision, and in bfloat16 need `KahanAdamW`."""
    set_seed(seed)
    lora, family = tuning.method == "lora", source.prompter.family
    model = source.load(checkpoint, trainable=True, in_four_bits=tuning.bits == 4)
    towers = family.vision(model.model) if family and not hasattr(model, "peft_config") else []
    if not family and source.prompter.sees:
        towers = [model.get_encoder(modality="image")]
    if lora and checkpoint == "base":
        own = family.lora_targets if family else _linear_layers(model, model.get_decoder())
        targets = "|".join(
            [own, *(each for tower in towers if tuning.vision and (each := _linear_layers(model, tower)))]
        )
        model = get_peft_model(model, LoraConfig(r=tuning.rank, lora_alpha=2 * tuning.rank, target_modules=targets))
    if lora:
        model.peft_config["default"].base_model_name_or_path = source.params.model
    else:
        for module in [*([] if tuning.vision else towers), *(family.unused(model.model) if family else [])]:
            module.requires_grad_(False)
    return model


def _linear_layers(model: Any, part: Any) -> str:
    """A pattern for the linear layers in a part of the model. It is empty where there are none."""
    prefix = next(name for name, module in model.named_modules() if module is part)
    names = (name for name, module in part.named_modules(prefix=prefix) if isinstance(module, torch.nn.Linear))
    return "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)) for name in names}))


def shard(packed: PackedModel) -> None:
    """FSDP, with each decoder layer as a unit and all the rest as one.

    Ranks call the vision tower and the head unequally often. As units of their own, which accelerate would make them,
    they would leave the ranks waiting for each other.
    """
    mesh = init_device_mesh(packed.device.type, (ranks.count(),))
    for unit in (*packed.language_model.layers, packed.model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    packed.model._is_distributed_loading_by_transformers = True  # tells the trainer not to wrap it again


def is_sharded(model: Any) -> bool:
    return isinstance(model, FSDPModule)


def whole_weights(model: Any) -> dict[str, torch.Tensor]:
    """All that a checkpoint holds: the parameters, with tied ones once, and the persistent buffers."""
    if is_sharded(model):
        model.reshard()
    stored = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def save_weights(model: Any, folder: Path) -> None:
    """Every rank takes part, and the first writes."""
    if hasattr(model, "peft_config"):
        if ranks.own() == 0:
            model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
            token_rows.save(model.get_base_model(), folder)
            (folder / "README.md").unlink(missing_ok=True)
    else:
        state = {name: ranks.for_saving(weight) for name, weight in whole_weights(model).items()}
        if ranks.own() == 0:
            model.save_pretrained(folder, state_dict=state)
    ranks.gather(None)
