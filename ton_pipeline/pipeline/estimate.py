"""Whether each stage fits its device, from the model's configuration alone, and which keys would make it fit."""

import copy
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig

from ton_pipeline.errors import TonError
from ton_pipeline.experiment.schema import MICRO_BATCH_KEYS
from ton_pipeline.modeling.families import family_of
from ton_pipeline.models.sizing import Sizing, usable
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.project import Project
from ton_pipeline.store.pins import pinned

Edits = dict[str, Any]
"""New values of experiment keys, by their dotted names."""


class NoEstimateError(TonError):
    pass


@dataclass(frozen=True)
class Devices:
    memory: float
    """Bytes on each."""
    count: int
    gpu: bool = True


@dataclass(frozen=True)
class Estimate:
    node: Node
    sizing: Sizing
    devices: Devices

    @property
    def parts(self) -> dict[str, float]:
        return self.sizing.peak(self.sizing.micro_batch(self.devices.memory))

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        enough = self.sizing.devices <= self.devices.count or not self.devices.gpu
        return enough and self.peak <= usable(self.devices.memory)

    @property
    def hopeless(self) -> bool:
        """It would not fit even with the smallest images and completions, so no data can save it."""
        small = replace(self.sizing, prompt_tokens=1, image_tokens=1, target_tokens=1)
        sections = ("thoughts", "grpo", "evaluate")
        return not replace(self, sizing=small).edited({f"{name}.max_tokens": 1 for name in sections}).fits

    def edited(self, edits: Edits) -> "Estimate":
        params, placement = copy.deepcopy((self.sizing.params, self.sizing.placement))
        for name, value in edits.items():
            section, _, key = name.rpartition(".")
            holder = (placement.get(section) or params.get(section, {})) if section else params
            holder[key] = value
            if key == MICRO_BATCH_KEYS.get(section):
                placement["fit_micro_batch"] = False
        scale = params["image"]["max_pixels"] / self.sizing.params["image"]["max_pixels"]
        fewer = round(self.sizing.image_tokens * (1 - scale))
        lengths = {"image_tokens": self.sizing.image_tokens - fewer, "prompt_tokens": self.sizing.prompt_tokens - fewer}
        return replace(self, sizing=replace(self.sizing, params=params, placement=placement, **lengths))

    def problem(self) -> str:
        """For a stage that does not fit: what it needs, and the fewest and mildest keys that would make it fit."""
        needs = f"{self.node.asset} needs about {self.peak / 1e9:.1f} GB"
        room = f"{usable(self.devices.memory) / 1e9:.1f} GB of {self.devices.memory / 1e9:.0f} are usable"
        if self.sizing.devices > self.devices.count and self.devices.gpu:
            needs, room = (
                f"{needs} on each of {self.sizing.devices} GPUs",
                f"there are {self.devices.count}, where {room}",
            )
        keys = ", ".join(f"`{name}: {json.dumps(value).strip(chr(34))}`" for name, value in self._remedy().items())
        return f"{needs}, and {room}. " + (f"It would fit with {keys}." if keys else "Choose a smaller `model`.")

    def _remedy(self) -> Edits:
        taken: list[Edits] = []
        for edits in self._options():
            taken.append(edits)
            if self.edited(_joined(taken)).fits:
                break
        else:
            return {}
        for edits in taken[-2::-1]:
            if self.edited(_joined(each for each in taken if each is not edits)).fits:
                taken.remove(edits)
        return _joined(taken)

    def _options(self) -> Iterator[Edits]:
        """From those that change no result to those that change it most."""
        stage, params = self.node.stage, self.sizing.params
        section = {"predictions": "evaluate", "pass_rates": "evaluate", "gains": "grpo"}.get(stage, stage)
        if stage in MICRO_BATCH_KEYS:
            yield {f"{stage}.{MICRO_BATCH_KEYS[stage]}": 1}
        if stage in ("sft", "grpo"):
            yield {f"{stage}.trl": {"activation_checkpointing": True}}
            yield {"execution.devices": self.devices.count}
            if params["tuning"]["method"] == "full":
                yield {"execution.strategy": "fsdp"}
        if stage not in ("sft", "choice"):
            yield {"vllm.tensor_parallel": self.devices.count}
            yield {f"{section}.engine": "transformers"}
        yield {"precision": "bfloat16"}
        if stage in ("sft", "grpo"):
            yield {"tuning.method": "lora"} | ({"tuning.vision": False} if params["tuning"]["vision"] else {})
        if stage not in ("sft", "choice", "pass_rates"):
            yield {f"{section}.max_tokens": params[section]["max_tokens"] // 2}
        yield {"image.max_pixels": max(4096, params["image"]["max_pixels"] // 2)}


def _joined(edits: Iterable[Edits]) -> Edits:
    return {name: value for each in edits for name, value in each.items()}


def estimates(project: Project, nodes: Iterable[Node], devices: Devices) -> list[Estimate]:
    """One for each stage that loads a model."""
    return [Estimate(node, _sizing(project, node, devices), devices) for node in nodes if STAGES[node.stage].uses_model]


def disk_bytes(found: list[Estimate]) -> float:
    """Every model, and the checkpoints of as many stages as can run at once. Arms that share a stage store it once."""
    disks = {each.node.code_version: each.sizing.disk() for each in found}.values()
    together = max(
        (each.devices.count // each.sizing.devices for each in found if each.node.stage in MICRO_BATCH_KEYS), default=1
    )
    checkpoints = sorted((disk["checkpoints"] for disk in disks), reverse=True)
    return sum(disk["model"] for disk in disks) + sum(checkpoints[: max(1, together)])


def _sizing(project: Project, node: Node, devices: Devices) -> Sizing:
    name, revision = node.params["model"], node.params.get("revision")
    if "revision" in node.params:
        config = _config(name, pinned(project, "model", name, revision) or revision)
    else:
        config = _config(str(project.path(name)), node.params["model_files"], local=True)
    if (family := family_of(config)) is None:
        raise NoEstimateError(f"model: there is no estimate for `{config.model_type}` models. Use `ton run --trial`.")
    return Sizing.of(node.stage, node.params, node.placement, config, family, on_gpu=devices.gpu)


@functools.cache
def _config(name: str, version: str | None, *, local: bool = False) -> Any:
    try:
        return AutoConfig.from_pretrained(name, revision=None if local else version, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise NoEstimateError(
            f"model: the configuration of `{name}` does not load. {str(error).splitlines()[0]}"
        ) from error
