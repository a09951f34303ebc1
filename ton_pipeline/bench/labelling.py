"""The workload `stops`: the answer after each paragraph of some thoughts, in one pass and by the plain loop.

Both sides take all the prompts as one batch, and decode the same scripted thoughts and then the model's own answers.
"""

import random
from collections.abc import Sequence

import torch

from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.paragraphs import CUE
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Branching, Ids, Prompt, Request, through_the_end

PARAGRAPHS, WORDS, ANSWER_TOKENS = 10, 32, 4
_VOCABULARY = ["the", "red", "blue", "cube", "left", "right", "one", "two", "and", "is", "of"]
Labels = list[list[Ids]]
"""For each thought, the tokens of its answer after each paragraph."""


class Labelling:
    """A scripted thought for each prompt. Its paragraphs have the same number of tokens."""

    def __init__(self, prompter: Prompter, prompts: Sequence[Prompt], seed: int) -> None:
        self._prompter, self._prompts, self._cue = prompter, prompts, prompter.encode(f"</think>\n\n{CUE}")
        rng, opening, gap = random.Random(seed), prompter.opening("<think>\n"), prompter.encode(".\n\n")

        def paragraph() -> Ids:
            return prompter.encode(" ".join(rng.choices(_VOCABULARY, k=WORDS)))[:WORDS] + gap

        self._thoughts = [sum((paragraph() for _ in range(PARAGRAPHS)), opening) for _ in prompts]
        self._points = [len(opening) + count * (WORDS + len(gap)) for count in range(1, PARAGRAPHS + 1)]

    def in_one_pass(self, decoder: PackedDecoder) -> Labels:
        branching = Branching(lambda ids: len(ids) in self._points, self._cue, ANSWER_TOKENS)
        pairs = zip(self._prompts, self._thoughts, strict=True)
        requests = [Request(prompt, forced=thought, branching=branching) for prompt, thought in pairs]
        return [[ids for _, ids in each.branches] for each in decoder.generate(requests, self._points[-1] + 1, 0)]

    @torch.no_grad()
    def in_a_loop(self, engine: GenerateEngine) -> Labels:
        """transformers generates the thoughts, and is then prompted again at each paragraph."""
        prompter, model, prompts = self._prompter, engine.model, self._prompts
        requests = [Request(prompt, forced=script) for prompt, script in zip(prompts, self._thoughts, strict=True)]
        thoughts = engine.generate(requests, self._points[-1] + 1, 0)
        texts, images = [prompt.text for prompt in prompts], [prompt.images for prompt in prompts]
        inputs = prompter.inputs(texts, images, padding=True, return_tensors="pt").to(model.device)
        labels: Labels = [[] for _ in prompts]
        for point in self._points:
            added_BC = torch.tensor([thought.ids[:point] + self._cue for thought in thoughts], device=model.device)
            ids_BT = torch.cat([inputs["input_ids"], added_BC], dim=1)
            mask_BT = torch.cat([inputs["attention_mask"], torch.ones_like(added_BC)], dim=1)
            output_BT = model.generate(
                **{**inputs, "input_ids": ids_BT, "attention_mask": mask_BT},
                max_new_tokens=ANSWER_TOKENS,
                do_sample=False,
                eos_token_id=sorted(prompter.end_ids),
                suppress_tokens=prompter.never_sampled or None,
            )
            for answers, ids in zip(labels, output_BT[:, ids_BT.shape[1] :].tolist(), strict=True):
                answers.append(through_the_end(ids, prompter.end_ids))
        return labels
