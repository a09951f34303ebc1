"""Writes a linear probe into a model's weights, so that plain greedy decoding follows it.

The probe reads what attention has gathered at the end of the opening tag, where the next token decides between a skip
and a thought: the input a of `o_proj`, in the upper half of the layers. Each of those layers gains a rank-one term,

    W ← W + u wᵀ,

where w is that layer's part of the probe, and u the shortest vector that adds 1 to the margin of a skip. To first order
the margin then grows by Σ w·a. Shapes: N examples, L edited layers, D the width of a, H that of the hidden state.
"""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ton_pipeline.modeling.packing import Row
from ton_pipeline.modeling.sequences import Prompt
from ton_pipeline.models.loading import ModelSource, is_adapter
from ton_pipeline.store.files import read_json, write_json

PROMPTS_PER_PASS = 8
ELSEWHERE = 10.0
"""How much a probe's effect at other positions counts in its penalty, beside the size of its standardised weights."""
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Hook = Callable[[int, Tensor, Tensor], Tensor | None]
"""Gets an edited layer's number, and the input [T, D] and the output [T, H] of its `o_proj`. It may replace that."""


@dataclass(frozen=True)
class Edit:
    reads_LD: Tensor
    writes_LH: Tensor


class Editor:
    """The model after GRPO. A margin is the logit of a skip's first token less the highest other logit."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._model = source, source.load("grpo").eval().requires_grad_(False)
        self._packed, forcing = source.packed(self._model, "grpo"), source.prompter.forcing
        self._opening, self._skip = forcing.opening, forcing.skip[len(forcing.opening)]
        layers = self._packed.language_model.layers
        self._first = len(layers) // 2
        self._projections = [layer.self_attn.o_proj for layer in layers[self._first :]]

    @torch.no_grad()
    def read(self, prompts: Sequence[Prompt], report: Callable[[int], None]) -> tuple[Tensor, Tensor]:
        """The activations [L, N, D] at the deciding position, and the margins [N]."""
        activations: list[list[Tensor]] = [[] for _ in self._projections]
        margins = []
        for at in range(0, len(prompts), PROMPTS_PER_PASS):
            part = prompts[at : at + PROMPTS_PER_PASS]
            last_B = torch.stack([path[-1] for path in self._packed.pack([(p, self._opening) for p in part]).paths])
            with self._hooked(lambda n, input_TD, _, last_B=last_B: activations[n].append(input_TD[last_B].float())):  # type: ignore[misc]
                margins.append(self._margins(part))
            report(at + len(part))
        return torch.stack([torch.cat(layer) for layer in activations]), torch.cat(margins).cpu().double()

    @torch.no_grad()
    def whiten(self, activations_LND: Tensor, rows: Sequence[Row]) -> Tensor:
        """P⁻¹ a for each activation, where wᵀ P w is the penalty on a layer's part of the probe.

        The edit acts at every position, and must leave thoughts and answers as they are. So P holds the second moment
        of the activations at all other positions of `rows`, beside each feature's variance at the deciding one.
        """
        layers, _, width = activations_LND.shape
        moment_LDD = activations_LND.new_zeros(layers, width, width)
        for at in range(0, len(rows), PROMPTS_PER_PASS):
            pack = self._packed.pack(part := rows[at : at + PROMPTS_PER_PASS])
            other_T = torch.ones_like(pack.ids_T, dtype=torch.bool)
            for (prompt, _), path in zip(part, pack.paths, strict=True):
                other_T[path[len(prompt.ids) + len(self._opening) - 1]] = False

            def add(n: int, input_TD: Tensor, _: Tensor, other_T: Tensor = other_T) -> None:
                moment_LDD[n].addmm_(input_TD[other_T].float().T, input_TD[other_T].float())

            with self._hooked(add):
                self._packed.hidden(pack)
        whitened = []
        for activations_ND, moment_DD in zip(activations_LND, moment_LDD, strict=True):
            variance_D = activations_ND.var(0) + 1e-8 * activations_ND.square().mean()
            penalty_DD = ELSEWHERE * variance_D.mean() * moment_DD / moment_DD.diag().mean()
            penalty_DD += (variance_D + 0.01 * variance_D.mean()).diag()
            whitened.append(torch.linalg.solve(penalty_DD.double(), activations_ND.T.double()).T)
        return torch.stack(whitened)

    def directions(self, prompts: Sequence[Prompt]) -> Tensor:
        """[L, H]: u = g / |g|² for each layer, where g is the margin's mean gradient at the deciding position."""
        width = self._projections[0].out_features
        push_LH = torch.zeros(len(self._projections), width, device=self._packed.device, requires_grad=True)

        def add(n: int, _: Tensor, output_TH: Tensor) -> Tensor:
            return torch.cat([output_TH[:-1], output_TH[-1:] + push_LH[n].to(output_TH)])

        with self._hooked(add):
            for prompt in prompts:
                (self._margins([prompt]) / len(prompts)).backward()
        assert push_LH.grad is not None
        return push_LH.grad / push_LH.grad.square().sum(-1, keepdim=True).clamp(min=1e-20)

    @torch.no_grad()
    def margins(self, prompts: Sequence[Prompt], edit: Edit) -> Tensor:
        """With the edit in place."""

        def add(n: int, input_TD: Tensor, output_TH: Tensor) -> Tensor:
            return torch.addr(output_TH.float(), input_TD.float() @ edit.reads_LD[n], edit.writes_LH[n]).to(output_TH)

        with self._hooked(add):
            parts = [
                self._margins(prompts[at : at + PROMPTS_PER_PASS]) for at in range(0, len(prompts), PROMPTS_PER_PASS)
            ]
        return torch.cat(parts).cpu().double()

    @torch.no_grad()
    def save(self, edit: Edit, folder: Path) -> None:
        """In the form that GRPO saved: whole weights, or one adapter, whose rank grows by one."""
        before = self._source.saved("grpo")
        if is_adapter(before):
            self._extend(shutil.copytree(before, folder), edit)
            return
        generator = torch.Generator().manual_seed(0)
        for projection, reads_D, writes_H in zip(self._projections, edit.reads_LD, edit.writes_LH, strict=True):
            exact = torch.addr(projection.weight.float(), writes_H, reads_D).cpu()
            projection.weight.copy_(round_at_random(exact, generator) if projection.weight.itemsize == 2 else exact)
        self._model.save_pretrained(folder)
        self._source.prompter.processor.save_pretrained(folder)

    def _extend(self, adapter: Path, edit: Edit) -> None:
        weights, config = load_file(adapter / WEIGHTS), read_json(adapter / CONFIG)
        scale, rank = config["lora_alpha"] / config["r"], config["r"] + 1
        for name, weight in weights.items():
            reads = "lora_A" in name
            added = weight.new_zeros(weight.shape[reads])
            if (found := re.search(r"layers\.(\d+)\.self_attn\.o_proj", name)) and int(found[1]) >= self._first:
                added = (edit.reads_LD if reads else edit.writes_LH / scale)[int(found[1]) - self._first].to(weight)
            weights[name] = torch.cat([weight, added[None]]) if reads else torch.cat([weight, added[:, None]], dim=1)
        save_file(weights, adapter / WEIGHTS, {"format": "pt"})
        write_json(adapter / CONFIG, config | {"r": rank, "lora_alpha": round(scale * rank)})

    def _margins(self, prompts: Sequence[Prompt]) -> Tensor:
        logits_BV = self._packed.next_logits([(prompt, self._opening) for prompt in prompts])
        others_BV = torch.cat([logits_BV[:, : self._skip], logits_BV[:, self._skip + 1 :]], dim=1)
        return logits_BV[:, self._skip] - others_BV.amax(-1)

    @contextmanager
    def _hooked(self, hook: Hook) -> Iterator[None]:
        with ExitStack() as stack:
            for n, projection in enumerate(self._projections):

                def call(_: Any, inputs: tuple[Tensor], output_1TH: Tensor, n: int = n) -> Tensor:
                    changed_TH = hook(n, inputs[0][0], output_1TH[0])
                    return output_1TH if changed_TH is None else changed_TH[None]

                stack.enter_context(projection.register_forward_hook(call))
            yield


def round_at_random(exact: Tensor, generator: torch.Generator) -> Tensor:
    """To bfloat16, with the right mean. Most of an edit is below a weight's last bit, and would be rounded away."""
    noise = torch.randint(2**16, exact.shape, generator=generator, dtype=torch.int32)
    return ((exact.view(torch.int32) + noise) & -(2**16)).view(torch.float32).bfloat16()
