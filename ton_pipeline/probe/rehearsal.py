"""Times each kind of work with the base model, which is made to write what a trained one would."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from transformers import PrinterCallback, TrainerCallback

from ton_pipeline.choosing.activations import ROWS_PER_PASS
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.packing import Row
from ton_pipeline.packed.sequences import Request
from ton_pipeline.probe.sample import Lesson
from ton_pipeline.training import loop as training
from ton_pipeline.training import weights
from ton_pipeline.training.settings import Sft, Tuning
from ton_pipeline.training.sft.run import sft_config
from ton_pipeline.training.sft.trainer import PackedSftTrainer

SFT_STEPS, GRPO_STEPS = 6, 2
T = TypeVar("T")


def seconds_of(work: Callable[[], object]) -> float:
    since = time.monotonic()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic() - since


class Rehearsal:
    """Each method gives seconds. `token_seconds` is the pace of vLLM or a server, which cannot be made to write."""

    def __init__(self, source: ModelSource, lessons: list[Lesson], scratch: Path, token_seconds: float | None) -> None:
        self._source, self._lessons, self._scratch, self._token_seconds = source, lessons, scratch, token_seconds
        self._loaded: tuple[Tuning | None, Any, PackedModel] | None = None
        self.batch, self.sft_step, self.grpo_step = _once(self._batch), _once(self._sft_step), _once(self._grpo_step)
        self.loading = seconds_of(self._model)
        packed, first = self._model()[1], lessons[:ROWS_PER_PASS]
        for at in range(0, len(lessons), ROWS_PER_PASS):  # fills the feature cache, which the other timings rely on
            _prefill(packed, lessons[at : at + ROWS_PER_PASS])
        cached = _prefill(packed, first)
        self.cache, packed.cache = packed.cache, None
        images = {image for lesson in first for image in lesson.prompt.images}
        self.image = max(0, _prefill(packed, first) - cached) / len(images) if images else 0
        self.prompt, packed.cache = cached / len(first), self.cache

    def _batch(self, size: int, thinks: bool | None, max_tokens: int) -> float:
        """Examples that are decoded together: a forced skip, and a thought if it `thinks`. None is the base model."""
        lessons = self._lessons[:size]
        requests = [Request(lesson.prompt, 0, lesson.skip) for lesson in lessons]
        if thinks is not False:
            requests += [Request(lesson.prompt, 0, lesson.think if thinks else ()) for lesson in lessons]
        return self._decode(requests, max_tokens, None) * size / len(lessons)

    def _sft_step(self, tuning: Tuning, size: int, per_pass: int, dropout: float) -> float:
        lessons = islice(cycle(self._lessons), (SFT_STEPS + 1) * size)
        evenly = (int((n + 1) * dropout) > int(n * dropout) for n in range((SFT_STEPS + 1) * size))
        rows = [(each.prompt, each.skip if skips else each.think) for each, skips in zip(lessons, evenly, strict=True)]
        return self._train(tuning, rows, size, per_pass)

    def _grpo_step(
        self, tuning: Tuning, prompts: int, per_pass: int, group: int, skips: int, max_tokens: int
    ) -> tuple[float, float]:
        """Sampling, and the update. A group's thoughts are those of other examples, so they differ as samples do."""
        thoughts, rows = cycle(lesson.think for lesson in self._lessons), list[Row]()
        for lesson in islice(cycle(self._lessons), (GRPO_STEPS + 1) * prompts):
            completions = [*islice(thoughts, group - skips), *[lesson.skip] * skips]
            rows += [(lesson.prompt, ids[:max_tokens]) for ids in completions]
        size, requests = prompts * group, [Request(prompt, 0, ids) for prompt, ids in rows]
        sampling = fmean(self._decode(requests[n * size :][:size], max_tokens, tuning) for n in range(GRPO_STEPS))
        return sampling, self._train(tuning, rows, size, per_pass * group)

    def _decode(self, requests: list[Request], max_tokens: int, tuning: Tuning | None) -> float:
        if self._token_seconds:
            return self._token_seconds * sum(min(len(each.forced) or max_tokens, max_tokens) for each in requests)
        engine = PackedDecoder(self._model(tuning)[1])
        return seconds_of(lambda: engine.generate(requests, max_tokens, 0))

    def _train(self, tuning: Tuning, rows: list[Row], size: int, per_pass: int) -> float:
        """A step of the real trainer, but for the first, which warms it up. The weights are thrown away."""
        (model, packed), clock = self._model(tuning), _Clock()
        settings = Sft(batch_size=size, examples_per_pass=per_pass, learning_rate=1e-8)
        args = sft_config(
            settings, len(rows) // size, training.arguments(self._scratch, 0, self._source.params.precision)
        )
        trainer = PackedSftTrainer(model, packed, self._source.prompter, rows, list(range(len(rows))), args)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
        self._loaded = None
        return (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)

    def _model(self, tuning: Tuning | None = None) -> tuple[Any, PackedModel]:
        """Only one is in memory at a time."""
        if not self._loaded or self._loaded[0] != tuning:
            self._loaded, source = None, self._source
            model = weights.trainable_model(source, "base", tuning, 0) if tuning else source.load().eval()
            self._loaded = tuning, model, source.packed(model, train_vision=bool(tuning and tuning.vision))
        return self._loaded[1:]


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "loss" in given["logs"]:  # reading the loss has waited for a GPU
            self.ends.append(time.monotonic())


def _once(timer: Callable[..., T]) -> Callable[..., T]:
    """Arms with equal settings share a timing. `functools.cache` cannot hash the settings."""
    known: dict[str, T] = {}

    def timed(*settings: object) -> T:
        if (key := repr(settings)) not in known:
            known[key] = timer(*settings)
        return known[key]

    return timed


@torch.no_grad()
def _prefill(packed: PackedModel, lessons: Sequence[Lesson]) -> float:
    return seconds_of(lambda: packed.hidden(packed.pack([(lesson.prompt, ()) for lesson in lessons])))
