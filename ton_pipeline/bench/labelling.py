"""The workload `stops`: the answer after each paragraph of some thoughts, in one pass and by the plain loop.

Both sides decode the same scripted thoughts token by token, and then the model's own answers.
"""

import random
from collections.abc import Sequence

import torch

from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.paragraphs import CUE
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Branching, Ids, Prompt, Request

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
        """For each prompt, transformers generates the thought, and is then prompted again at each paragraph."""
        prompter, model, labels = self._prompter, engine.model, []
        for prompt, script in zip(self._prompts, self._thoughts, strict=True):
            (thought,) = engine.generate([Request(prompt, forced=script)], len(script) + 1, 0)
            inputs = prompter.inputs([prompt.text], [prompt.images], return_tensors="pt").to(model.device)
            labels.append(answers := list[Ids]())
            for point in self._points:
                ids_1T = torch.tensor([prompt.ids + thought.ids[:point] + self._cue], device=model.device)
                output_1T = model.generate(
                    **{**inputs, "input_ids": ids_1T, "attention_mask": torch.ones_like(ids_1T)},
                    max_new_tokens=ANSWER_TOKENS,
                    do_sample=False,
                    eos_token_id=sorted(prompter.end_ids),
                    suppress_tokens=prompter.never_sampled or None,
                )
                answers.append(tuple(output_1T[0, ids_1T.shape[1] :].tolist()))
        return labels
