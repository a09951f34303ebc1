"""The time of each stage, from its amount of work and the rehearsal of that work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ton_pipeline.choosing.fitting import CHECKED, COMPLETED
from ton_pipeline.data.examples import held_out
from ton_pipeline.example import Example
from ton_pipeline.models.feature_cache import FeatureCache
from ton_pipeline.probe.rehearsal import Rehearsal
from ton_pipeline.runtime.plan import Node
from ton_pipeline.stages.choice import ChoiceParams
from ton_pipeline.stages.corpus import CorpusParams
from ton_pipeline.stages.gains import GainsParams
from ton_pipeline.stages.grpo import GrpoParams
from ton_pipeline.stages.pass_rates import SHARD, PassRatesParams
from ton_pipeline.stages.predictions import PredictionsParams
from ton_pipeline.stages.sft import SftParams
from ton_pipeline.stages.thoughts import ThoughtsParams
from ton_pipeline.training.sft.run import PROBES
from ton_pipeline.training.tables import ValidatedParams

REFERENCE = 1 / 3
"""A forward pass, as a share of an update."""


@dataclass
class Timing:
    """Ask for the stages in their order, because an image is encoded by the first that reads it."""

    rehearsal: Rehearsal
    examples: list[Example]
    importing: float
    """The seconds until a stage's process has its libraries."""
    thought: float
    """The seconds of reverse thinking on one example."""
    max_tokens: int
    _encoded: set[Path] = field(default_factory=set)
    _evaluated: set[object] = field(default_factory=set)

    def seconds(self, node: Node) -> float:
        params, train = node.params, [example for example in self.examples if example.split == "train"]
        work, start = node.stage.work(params, self.examples), self.importing + self.rehearsal.loading
        match params:
            case ThoughtsParams():
                return start + work * self.thought + self._images([each for each in train if not each.thought])
            case PassRatesParams():
                return start + self._answers(train, SHARD["transformers"], thinks=False)
            case SftParams():
                return start + self._sft(node, params, train, math.ceil(work))
            case GrpoParams():
                return start + self._grpo(node, params, train)
            case GainsParams():
                return start + self._answers(train[: int(work)], params.batch_size, params.grpo.max_tokens)
            case ChoiceParams():
                return start + (work + 2 * min(work, COMPLETED + CHECKED)) * self.rehearsal.prompt
            case PredictionsParams():
                return start + self._predictions(node, params)
        return 0

    def _sft(self, node: Node, params: SftParams, train: list[Example], steps: int) -> float:
        sft, dropout = params.sft, _dropout(node) or 0
        step = self.rehearsal.sft_step(params.tuning, sft.batch_size, sft.examples_per_pass, dropout)
        format_check = self.rehearsal.loading + self._answers(train[:PROBES], PROBES, thinks=dropout < 1)
        return (
            steps * step
            + self._images(train[: steps * sft.batch_size])
            + format_check
            + self._validation(params, steps)
        )

    def _grpo(self, node: Node, params: GrpoParams, train: list[Example]) -> float:
        grpo = params.grpo
        skips = round(grpo.generations * (0.5 if grpo.price_key() else _dropout(node) or 0))
        shape = grpo.prompts_per_step, grpo.prompts_per_pass, grpo.generations, skips, grpo.max_tokens
        sampling, update = self.rehearsal.grpo_step(params.tuning, *shape)
        steps = grpo.steps * (sampling + update * (1 + REFERENCE * bool(grpo.beta)))
        images = self._images(train[: grpo.steps * grpo.prompts_per_step])
        return steps + images + self._validation(params, grpo.steps, at_the_start=True)

    def _validation(self, params: ValidatedParams, steps: int, *, at_the_start: bool = False) -> float:
        if not (settings := params.validation):
            return 0
        sample = [example for example in self.examples if example.split == "validation"][: settings.examples]
        return self._images(sample) + (math.ceil(steps / settings.every) + at_the_start) * self._answers(sample, PROBES)

    def _predictions(self, node: Node, params: PredictionsParams) -> float:
        evaluate, dropout, seconds = params.evaluate, _dropout(node), 0.0
        examples, thinks = held_out(self.examples, evaluate.splits), None
        for name in evaluate.checkpoints:
            thinks = None if name == "base" or dropout is None else "think" in evaluate.modes or dropout < 1
            shared = (node.parents[name].code_version if name in node.parents else name, evaluate.model_dump_json())
            if shared not in self._evaluated:
                self._evaluated.add(shared)
                passes = 1 + (name == "base" and evaluate.direct)
                seconds += self.rehearsal.loading + self._images(examples)
                seconds += passes * self._answers(examples, evaluate.batch_size, evaluate.max_tokens, thinks=thinks)
        if timed := min(evaluate.timed, len(examples)):
            alone = self.rehearsal.batch(1, thinks, evaluate.max_tokens) + self.rehearsal.image
            seconds += self.rehearsal.loading + timed * len(evaluate.modes) * alone
        return seconds

    def _answers(
        self, examples: Sequence[Example], size: int, max_tokens: int | None = None, *, thinks: bool | None = True
    ) -> float:
        if not examples:
            return 0
        batch = self.rehearsal.batch(size, thinks, max_tokens or self.max_tokens)
        return batch * len(examples) / size + self._images(examples)

    def _images(self, examples: Sequence[Example]) -> float:
        new, cache = {image for example in examples for image in example.images} - self._encoded, self.rehearsal.cache
        self._encoded |= new
        assert isinstance(cache, FeatureCache)
        return self.rehearsal.image * sum(image not in cache for image in new)


def _dropout(node: Node) -> float | None:
    """None for an arm without SFT."""
    return next((each.params.corpus.dropout for each in node.lineage() if isinstance(each.params, CorpusParams)), None)
