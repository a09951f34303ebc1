"""One side of a workload, in a process of its own so that its peak memory is its own."""

import functools
import json
import random
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image

from ton_pipeline.answers.completion import SKIP, read_completion, write_completion
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.bench.catalog import Workload
from ton_pipeline.bench.labelling import Labelling
from ton_pipeline.bench.random_qwen import byte_vocabulary, save_random_qwen
from ton_pipeline.bench.scripted import scripted_trainer
from ton_pipeline.bench.stopwatch import Rounds, Stopwatch, matmul_peak
from ton_pipeline.data.examples import image_path
from ton_pipeline.data.images.storage import store_image
from ton_pipeline.data.sources.scenes import draw_scene
from ton_pipeline.engines.completions import predict
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.example import Example
from ton_pipeline.machine import best_precision
from ton_pipeline.models.loading import ModelSource, device
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Generation, Ids, Request
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.settings import Image as ImageLimits
from ton_pipeline.runtime.params import ModelParams, PointFormat, edited
from ton_pipeline.runtime.store.pins import pin
from ton_pipeline.training import loop
from ton_pipeline.training.grpo.groups import GroupRewards, RolloutLog, Task
from ton_pipeline.training.grpo.run import grpo_config
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.settings import Sft, Tuning
from ton_pipeline.training.sft.run import sft_config
from ton_pipeline.training.sft.stock import stock_sft_trainer
from ton_pipeline.training.sft.trainer import PackedSftTrainer
from ton_pipeline.training.weights import trainable_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SFT_IMAGES, EVALUATED, LABELLED, QWEN_MERGES = 4, 8, 8, 6000


class Side:
    def __init__(self, workload: Workload, scratch: Path, rounds: int, stopwatch: Stopwatch, *, ours: bool) -> None:
        self.workload, self.project, self.stopwatch, self.ours = workload, Project(scratch), stopwatch, ours
        # Steps of a real GRPO run on the drawn shapes, from its start to its end.
        steps = json.loads(Path(__file__).with_name("rollouts.json").read_bytes())
        self.steps = [steps[(2 * index + 1) * len(steps) // (2 * rounds)] for index in range(rounds)]
        self.steps += self.steps[-1:] * ours  # once more, to count its operations
        self.tuning = Tuning(method="full", vision=True) if workload.qwen else Tuning()
        self.source, self._drawn = self._source(), 0
        self.prompter = self.source.prompter
        stopwatch.facts["peak"] = matmul_peak(self.source.dtype, device())

    def grpo(self) -> None:
        size, per_step = self.workload.generations, self.workload.groups
        groups = [group for step in self.steps for group in step[:per_step]]
        tasks = [self._task(group, self._image()) for group in groups]
        completions = [ids for index, group in enumerate(groups) for ids in self._completions(group, index)]
        # Each side's faster pass size. Stock TRL pads a pass to its longest row, and so does best with one group.
        per_pass = 1 if self.workload.qwen or not self.ours else 2 if self.workload.thought_tokens else per_step
        settings = Grpo(
            steps=len(self.steps),
            prompts_per_step=per_step,
            prompts_per_pass=per_pass,
            generations=size,
            learning_rate=1e-6,
            beta=self.workload.beta,
            max_tokens=max(map(len, completions)),
            skip_bonus=0.2,
        )
        rewards = GroupRewards(settings, Scorer(self.project), self.prompter, RolloutLog([]))
        timed = range(len(groups) - per_step * self.ours)
        rewarded = [
            rewards(0, tasks[i], [Generation(ids, False) for ids in completions[i * size : (i + 1) * size]])
            for i in timed
        ]
        self.stopwatch.facts["duplicates"] = 1 - fmean(
            len({rollout.ids for rollout in group.rollouts}) / size for group in rewarded
        )
        self.stopwatch.facts["flat_groups"] = fmean(len(set(group.rewards())) == 1 for group in rewarded)

        model, args = (
            trainable_model(self.source, "base", self.tuning, 0),
            grpo_config(settings, self._arguments()),
        )
        trainer = scripted_trainer(model, self.source, self.tuning, tasks, completions, args, rewards, ours=self.ours)
        if self.ours:
            self.stopwatch.watch(trainer, "_roll_out", "generation")
            self.stopwatch.watch(trainer, "_reference_log_probs", "reference")
        self._train(trainer, 1)

    def passes(self) -> None:
        """One group in a pass, which is the faster for both."""
        from ton_pipeline.bench.prefix_grouper import grouped_log_probs

        model = trainable_model(self.source, "base", self.tuning, 0).train()
        packed = self.source.packed(model) if self.ours else None
        if packed:
            self.stopwatch.watch(packed, "_features_of", "vision")
            self.stopwatch.watch(packed, "log_probs", "forward")
            self.stopwatch.watch(torch.autograd, "backward", "backward")
        for step in self.steps:
            groups = enumerate(step[: self.workload.groups])
            work = [(self._task(group, self._image()).prompt, self._completions(group, n)) for n, group in groups]
            self.stopwatch.begin()
            for prompt, completions in work:
                with torch.autocast(device().type, enabled=self.source.dtype != torch.float32, dtype=torch.bfloat16):
                    if packed:
                        log_probs = packed.log_probs(model, [(prompt, ids) for ids in completions])
                    else:
                        log_probs = grouped_log_probs(model.get_base_model(), self.prompter, prompt, completions)
                torch.stack([row.mean() for row in log_probs]).mean().backward()
            self.stopwatch.end()

    def sft(self) -> None:
        """A round is two epochs over three questions on each of a few images."""
        rows, order = [], []
        for step in self.steps:
            for _ in range(SFT_IMAGES):
                image = self._image()
                for group in step[:3]:
                    rows.append(
                        (self._task(group, image).prompt, self.prompter.target(group["completions"][0].strip()))
                    )
            size = 3 * SFT_IMAGES
            order += [len(rows) - size + index for index in loop.schedule(size, 2, size, 0)]
        settings, steps = Sft(batch_size=8, learning_rate=1e-6), 2 * 3 * SFT_IMAGES // 8
        args = sft_config(settings, steps * len(self.steps), self._arguments())
        model = trainable_model(self.source, "base", self.tuning, 0)
        if self.ours:
            self._train(PackedSftTrainer(model, self.source.packed(model), self.prompter, rows, order, args), steps)
        else:
            self._train(stock_sft_trainer(model, self.prompter, rows, order, args), steps)

    def evaluate(self) -> None:
        """One question an image, and the untrained model, whose three modes have little in common."""
        model, forcing = self.source.load().eval().requires_grad_(False), self.prompter.forcing
        packed = self.source.packed(model) if self.ours else None
        if packed:
            engine = PackedDecoder(packed)
            self.stopwatch.watch(packed, "_features_of", "vision")
        for step in self.steps:
            prompts = [self._task(step[index % len(step)], self._image()).prompt for index in range(EVALUATED)]
            self.stopwatch.begin()
            if packed:
                batch = [dict.fromkeys(("auto", "think", "skip"), prompt) for prompt in prompts]
                predict(engine, self.prompter, batch, 32)
            else:
                for forced, banned in (((), ()), (forcing.opening, forcing.blank), (forcing.skip, ())):
                    GenerateEngine(model, self.prompter).generate(
                        [Request(p, 0, forced, banned) for p in prompts], 32, 0
                    )
            self.stopwatch.end()

    def stops(self) -> None:
        model = self.source.load().eval().requires_grad_(False)
        decoder = PackedDecoder(self.source.packed(model)) if self.ours else None
        for seed, step in enumerate(self.steps):
            prompts = [self._task(step[index % len(step)], self._image()).prompt for index in range(LABELLED)]
            work = Labelling(self.prompter, prompts, seed)
            self.stopwatch.begin()
            labels = work.in_one_pass(decoder) if decoder else work.in_a_loop(GenerateEngine(model, self.prompter))
            self.stopwatch.facts["labels"] = [answer for answers in labels for answer in answers]
            self.stopwatch.end()

    def _train(self, trainer: Any, steps_per_round: int) -> None:
        if self.ours:
            self.stopwatch.watch(trainer.packed, "_features_of", "vision")
            self.stopwatch.watch(trainer, "compute_loss", "forward")
            self.stopwatch.watch(trainer.accelerator, "backward", "backward")
        trainer.add_callback(Rounds(self.stopwatch, steps_per_round))
        trainer.train()

    def _arguments(self) -> dict[str, Any]:
        return loop.arguments(self.project.root / "trainer", 0, self.source.params.precision)

    def _source(self) -> ModelSource:
        image, prompt = ImageLimits(max_pixels=self.workload.side**2), PointFormat(coordinates="auto")
        params = ModelParams(model=MODEL, precision=best_precision(), image=image, prompt=prompt)
        smol = ModelSource(self.project, params.pinned(functools.partial(pin, self.project)))
        if not self.workload.qwen:
            return smol
        # The commonest of SmolVLM's tokens keep completions near their real length, and the head near its real share.
        bpe = json.loads(smol.prompter.tokenizer.backend_tokenizer.to_str())["model"]
        merges = [tuple(pair) for pair in bpe["merges"][:QWEN_MERGES]]
        shape: dict[str, Any] = {"width": 384, "layers": 8, "vision_width": 256, "vision_layers": 6, "head": 64}
        save_random_qwen(self.project.root / "qwen", bpe=(byte_vocabulary(merges), merges), **shape)
        local = {"model": "qwen", "model_files": "random", "image.max_pixels": 600 * 28**2}
        return ModelSource(self.project, edited(params, local))

    def _image(self) -> Path:
        self._drawn += 1
        size = (30 * 28, 20 * 28) if self.workload.qwen else (self.workload.side,) * 2
        picture = Image.open(BytesIO(draw_scene(random.Random(self._drawn), 4))).resize(size)
        return image_path(self.project, store_image(self.project, picture, 2**30).stored)

    def _task(self, group: dict[str, Any], image: Path) -> Task:
        example = Example(image.stem, "train", (image,), group["question"], group["answer"], "number")
        return Task(example, self.prompter.prompt(example, think_prompt))

    def _completions(self, group: dict[str, Any], seed: int) -> list[Ids]:
        texts = [group["completions"][index % 8].strip() for index in range(self.workload.generations)]
        if not self.workload.thought_tokens:
            return [self.prompter.target(text) for text in texts]
        rng, words, completions = (
            random.Random(seed),
            ["the", "red", "blue", "cube", "left", "right", "one", "two", "and", "is", "of"],
            [],
        )
        for index, text in enumerate(texts):
            room = self.workload.thought_tokens - len(self.prompter.target(write_completion("So", "3")))
            thought = " ".join(["So", *rng.choices(words, k=room)]) if index % 2 else SKIP
            answer = str(int(group["answer"]) + index // 2) if self.workload.distinct else read_completion(text).answer
            completions.append(self.prompter.target(write_completion(thought, answer or "0")))
        return completions
