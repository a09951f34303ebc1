"""Whether each stage fits its device, from the model's configuration alone, and which keys would make it fit."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import psutil
from transformers import AutoConfig

from ton_pipeline import machine
from ton_pipeline.capacity.shapes import NoEstimateError, image_tokens, shape_of
from ton_pipeline.capacity.sizing import TEXT_TOKENS, Sizing, usable
from ton_pipeline.models.families import family_of
from ton_pipeline.project import Project
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import ModelParams, edited
from ton_pipeline.runtime.plan import Node

Edits = dict[str, Any]
"""New values of experiment keys, by their dotted names."""


@dataclass(frozen=True)
class Devices:
    """The GPUs that a run may use, or the main memory of a machine that has none."""

    memory: float
    """Bytes on each."""
    count: int
    gpu: bool = True

    @classmethod
    def of_this_machine(cls) -> Self:
        if card := machine.gpu_memory():
            return cls(card, len(machine.gpus()))
        return cls(psutil.virtual_memory().total, 1, gpu=False)


@dataclass(frozen=True)
class Estimate:
    """The peak memory of one node on these devices."""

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
        enough_devices = self.sizing.devices <= self.devices.count or not self.devices.gpu
        return enough_devices and self.peak <= usable(self.devices.memory)

    @property
    def never_fits(self) -> bool:
        """Whether it would not fit even with the smallest prompts and completions."""
        small = replace(self.sizing, prompt_tokens=1, image_tokens=1, target_tokens=1)
        return not replace(self, sizing=small).edited({f"{small.footprint.section}.max_tokens": 1}).fits

    def edited(self, edits: Edits) -> "Estimate":
        """The estimate with other values for these keys. Fewer pixels shorten the prompt in proportion."""
        if "evaluate.batch_size" in edits:  # some stages hold it apart from the keys that their output depends on
            edits = {**edits, "batch_size": edits["evaluate.batch_size"]}
        params, placement = edited(self.sizing.params, edits), edited(self.sizing.placement, edits)
        pixel_ratio = params.image.max_pixels / self.sizing.params.image.max_pixels
        fewer = round(self.sizing.image_tokens * (1 - pixel_ratio))
        lengths: Edits = {
            "image_tokens": self.sizing.image_tokens - fewer,
            "prompt_tokens": self.sizing.prompt_tokens - fewer,
        }
        return replace(self, sizing=replace(self.sizing, params=params, placement=placement, **lengths))

    def problem(self) -> str:
        """For a stage that does not fit: what it needs, and the fewest and mildest keys that would make it fit."""
        needs = f"{self.node.asset} needs about {self.peak / 1e9:.1f} GB"
        room = f"{usable(self.devices.memory) / 1e9:.1f} GB of {self.devices.memory / 1e9:.0f} are usable"
        if self.sizing.devices > self.devices.count and self.devices.gpu:
            needs = f"{needs} on each of {self.sizing.devices} GPUs"
            room = f"there are {self.devices.count}, where {room}"
        keys = ", ".join(f"`{name}: {_as_yaml(value)}`" for name, value in self._remedy().items())
        return f"{needs}, and {room}. " + (f"It would fit with {keys}." if keys else "Choose a smaller `model`.")

    def _remedy(self) -> Edits:
        """Adds options until the stage fits, and then drops each earlier one that it can do without."""
        taken: list[Edits] = []
        for edits in self._options():
            taken.append(edits)
            if self.edited(_joined(taken)).fits:
                break
        else:
            return {}
        for edits in reversed(taken[:-1]):
            if self.edited(_joined(each for each in taken if each is not edits)).fits:
                taken.remove(edits)
        return _joined(taken)

    def _options(self) -> Iterator[Edits]:
        """Edits that save memory, from those that change no result to those that change it most."""
        footprint = self.sizing.footprint
        section, steps, trained = footprint.section, footprint.steps, footprint.trained
        if steps and trained:
            yield {steps.micro_batch_key: 1}
            yield {f"{section}.trl.activation_checkpointing": True}
            yield {"execution.devices": self.devices.count}
            if not trained.rank:
                yield {"execution.strategy": "fsdp"}
        if section == "evaluate":
            yield from ({"evaluate.batch_size": size} for size in (16, 8, 4) if size < footprint.prompts)
        if self.sizing.params.engine:
            yield {"vllm.tensor_parallel": self.devices.count}
            yield {f"{section}.engine": "transformers"}
        yield {"precision": "bfloat16"}
        if steps and trained:
            yield {"tuning.method": "lora"} | ({"tuning.vision": False} if trained.vision else {})
            yield {"tuning.bits": 4} | ({f"{section}.engine": "transformers"} if self.sizing.params.engine else {})
        if footprint.max_tokens:
            yield {f"{section}.max_tokens": footprint.max_tokens // 2}
        if self.sizing.scales_images:
            yield {"image.max_pixels": max(4096, self.sizing.params.image.max_pixels // 2)}


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _joined(edits: Iterable[Edits]) -> Edits:
    return {name: value for each in edits for name, value in each.items()}


def estimates(project: Project, nodes: Iterable[Node], devices: Devices) -> list[Estimate]:
    """An estimate for each node whose stage has a footprint."""
    sized = (node for node in nodes if node.stage.footprint(node.params))
    return [Estimate(node, _sizing(project, node, devices), devices) for node in sized]


def known_estimates(project: Project, nodes: Iterable[Node], devices: Devices) -> list[Estimate]:
    """The same, without the nodes whose model has no estimate."""
    found = []
    for node in nodes:
        with contextlib.suppress(NoEstimateError):
            found += estimates(project, [node], devices)
    return found


def disk_bytes(found: list[Estimate]) -> float:
    """The disk for every model, and for the checkpoints of the stages that can run at once."""
    disks = {each.node.code_version: each.sizing.disk() for each in found}.values()  # a shared stage counts once
    training = [each for each in found if each.sizing.footprint.steps]
    together = max((each.devices.count // each.sizing.devices for each in training), default=1)
    checkpoints = sorted((disk["checkpoints"] for disk in disks), reverse=True)
    return sum(disk["model"] for disk in disks) + sum(checkpoints[: max(1, together)])


def _sizing(project: Project, node: Node, devices: Devices) -> Sizing:
    """The node's sizing, for a prompt with one image of the largest size allowed."""
    params = Outputs(project).params(node)
    assert isinstance(params, ModelParams)
    name = str(project.path(params.model)) if params.model_files else params.model
    version, remote_code = params.model_files or params.commit or params.revision, params.trust_remote_code
    config = _config(name, version, local=bool(params.model_files), remote_code=remote_code)
    image, shape = image_tokens(config, params.image.max_pixels), shape_of(config, remote_code=remote_code)
    packed, scales = family_of(config) is not None, image_tokens(config, params.image.max_pixels // 2) < image
    sizing = Sizing(node.stage, params, node.placement, shape, devices.gpu, image + TEXT_TOKENS, image)
    return replace(sizing, packed=packed, scales_images=scales)


@functools.cache
def _config(name: str, version: str | None, *, local: bool, remote_code: bool) -> Any:
    try:
        return AutoConfig.from_pretrained(name, revision=None if local else version, trust_remote_code=remote_code)
    except (OSError, ValueError) as error:
        raise NoEstimateError(
            f"model: the configuration of `{name}` does not load. {str(error).splitlines()[0]}"
        ) from error
