"""The engine on transformers' own `generate`: for models without a fast path, and the yardstick for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Generation, Request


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


class GenerateEngine:
    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self.prompter = model, prompter

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        prompter, steering = self.prompter, Steering(requests)
        texts, images = [request.prompt.text for request in requests], [request.prompt.images for request in requests]
        inputs = prompter.inputs(texts, images, padding=True, return_tensors="pt").to(self.model.device)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        config = GenerationConfig(
            max_new_tokens=max_tokens,
            do_sample=temperature > 0,
            eos_token_id=sorted(prompter.end_ids),
            pad_token_id=prompter.tokenizer.pad_token_id,
            suppress_tokens=prompter.never_sampled or None,
            **sampling,
        )
        # `generate` fills every unset field from the model's own config, so that one is put aside.
        own_config, self.model.generation_config = self.model.generation_config, config
        torch.manual_seed(requests[0].seed)
        try:
            output_BT = self.model.generate(**inputs, generation_config=config, logits_processor=[steering])
        finally:
            self.model.generation_config = own_config
        generations = []
        for ids, log_probs in zip(
            output_BT[:, inputs["input_ids"].shape[1] :].tolist(), steering.log_probs, strict=True
        ):
            end = next((index + 1 for index, token in enumerate(ids) if token in prompter.end_ids), None)
            generations.append(Generation(tuple(ids[:end]), end is None, tuple(log_probs)))
        return generations
