"""The engine on transformers' own `generate`: for models without a fast path, and the yardstick for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sampling import Sample, extend
from ton_pipeline.packed.sequences import Generation, Request, through_the_end


class Steering:
    """A logits processor that applies each request's forced and banned tokens."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.step = requests, 0
        self.log_probs: list[list[float]] = [[] for _ in requests]

    def __call__(self, ids_BT: Tensor, scores_BV: Tensor) -> Tensor:
        for scores_V, request, log_probs in zip(scores_BV, self.requests, self.log_probs, strict=True):
            if self.step < len(request.forced):
                token = request.forced[self.step]
                log_probs.append(float(scores_V.log_softmax(-1)[token]))
                scores_V.fill_(-torch.inf)[token] = 0
            elif self.step == len(request.forced):
                scores_V[list(request.banned)] = -torch.inf
        self.step += 1
        return scores_BV


class _Drawing:
    """A logits processor that draws each row's token from its request's own seed, and leaves only that one possible."""

    def __init__(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> None:
        unsteered = [Request(request.prompt, request.seed, cutoff=request.cutoff) for request in requests]
        self._samples = [Sample(request, temperature, max_tokens, frozenset()) for request in unsteered]

    def __call__(self, ids_BT: Tensor, scores_BV: Tensor) -> Tensor:
        extend([[sample] for sample in self._samples], scores_BV)
        drawn_B1 = ids_BT.new_tensor([sample.ids[-1:] for sample in self._samples])
        return torch.full_like(scores_BV, -torch.inf).scatter_(-1, drawn_B1, 0)


class GenerateEngine:
    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self.prompter = model, prompter

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        prompter, steering = self.prompter, Steering(requests)
        texts, images = [request.prompt.text for request in requests], [request.prompt.images for request in requests]
        inputs = prompter.inputs(texts, images, padding=True, return_tensors="pt").to(self.model.device)
        processors = [steering, _Drawing(requests, max_tokens, temperature)] if temperature else [steering]
        config = GenerationConfig(
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=sorted(prompter.end_ids),
            pad_token_id=prompter.tokenizer.pad_token_id,
            suppress_tokens=prompter.never_sampled or None,
        )
        # `generate` fills every unset field from the model's own config, so that one is put aside.
        own_config, self.model.generation_config = self.model.generation_config, config
        try:
            output_BT = self.model.generate(**inputs, generation_config=config, logits_processor=processors)
        finally:
            self.model.generation_config = own_config
        generations = []
        for ids, log_probs in zip(
            output_BT[:, inputs["input_ids"].shape[1] :].tolist(), steering.log_probs, strict=True
        ):
            written = through_the_end(ids, prompter.end_ids)
            generations.append(Generation(written, written[-1] not in prompter.end_ids, tuple(log_probs)))
        return generations
