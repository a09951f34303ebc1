"""TRL's GRPO trainer, with each image, prompt and distinct token computed once.

TRL keeps the optimizer loop and the loss. This class makes the rollouts and supplies the log-probabilities.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from ton_pipeline.engines.interface import Engine, Generation, Request
from ton_pipeline.hashing import seed_of
from ton_pipeline.models.packed import PackedModel
from ton_pipeline.training.groups import Group, Task
from ton_pipeline.training.routing import decision_loss, group_modes
from ton_pipeline.training.weights import shard


def _unused_reward(**_: Any) -> list[float]:
    raise AssertionError("TRL asks for a reward function, but rewards come from the judge")


class PackedGrpoTrainer(GRPOTrainer):
    def __init__(
        self,
        model: Any,
        packed: PackedModel,
        engine: Engine,
        tasks: Sequence[Task],
        order: list[int],
        args: GRPOConfig,
        judge: Callable[[int, Task, list[Generation]], Group],
        *,
        sharded: bool = False,
        routed: bool = False,
        trains_choice: bool = True,
    ) -> None:
        """`order` names the task of each place that remains in the run.

        `routed` forces half of each group each way. `trains_choice` then adds the loss of the choice between them.
        """
        if sharded:
            shard(packed)
        # TRL builds a full-tuning reference with the policy's attention, so that too is ours.
        places = args.max_steps * args.generation_batch_size // args.num_generations
        dataset = Dataset.from_dict({"place": range(places - len(order), places), "row": order})
        super().__init__(model, _unused_reward, args, train_dataset=dataset, processing_class=packed.prompter.processor)
        self.packed, self.engine, self.tasks, self.judge = packed, engine, tasks, judge
        self._modes = group_modes(self.num_generations, routed=routed)
        self._trains_choice = routed and trains_choice
        self._passes: list[list[Group]] = []
        self._reference = None
        if self.ref_model is not None:
            self._reference = PackedModel(self.accelerator.unwrap_model(self.ref_model), packed.prompter, packed.cache)
            self._reference.pixels = packed.pixels
            if sharded:
                shard(self._reference)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """The groups of the next pass. TRL hands every pass of a step the same batch, with each row G times."""
        if not self._passes:
            groups = self._roll_out(generation_batch[:: self.num_generations])
            size = self.args.per_device_train_batch_size // self.num_generations
            self._passes = [groups[start : start + size] for start in range(0, len(groups), size)]
        return self._passes.pop(0)

    def _roll_out(self, batch: list[dict[str, int]]) -> list[Group]:
        size, tasks = self.num_generations, [self.tasks[item["row"]] for item in batch]
        steer = self.packed.prompter.forcing.steer
        requests = [
            Request(task.prompt, seed_of(self.args.seed, item["place"], sample), *steer(mode))
            for task, item in zip(tasks, batch, strict=True)
            for sample, mode in enumerate(self._modes)
        ]
        self.model.eval()
        with self.accelerator.autocast():
            generations = self.engine.generate(requests, self.max_completion_length, self.temperature)
        self.model.train()
        step = self.state.global_step + 1
        return [self.judge(step, task, generations[i * size : (i + 1) * size]) for i, task in enumerate(tasks)]

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        groups: list[Group] = inputs
        device = self.accelerator.device
        completions = [torch.tensor(ids) for group in groups for ids in group.completions]
        ids_BC = pad_sequence(completions, batch_first=True).to(device)
        mask_BC = pad_sequence([torch.ones_like(ids) for ids in completions], batch_first=True).to(device)
        batch = {
            "prompt_ids": ids_BC[:, :0],
            "prompt_mask": mask_BC[:, :0],
            "completion_ids": ids_BC,
            "completion_mask": mask_BC,
            "advantages": torch.tensor(self._advantages(groups), device=device),
        }
        self.use_vllm = bool(groups[0].sampled_log_probs[0])  # turns on the importance correction in TRL's loss
        if self.use_vllm:
            rows = zip(completions, (row for group in groups for row in group.sampled_log_probs), strict=True)
            sampled = [torch.tensor([math.nan] * (len(ids) - len(row)) + list(row)) for ids, row in rows]  # NaN: forced
            batch["sampling_per_token_logps"] = pad_sequence(sampled, batch_first=True).to(device)
        if self.beta:
            batch["ref_per_token_logps"] = self._reference_log_probs(groups)
        log_probs_BC = self._log_probs(self.packed, model, groups)
        if forced := [count for group in groups for count in group.forced or ()]:
            free_BC = mask_BC * (torch.arange(mask_BC.shape[1]) >= torch.tensor(forced)[:, None]).to(device)
            # TRL averages over the tokens that it keeps. A skip's few would then outweigh a thought's.
            batch |= {"tool_mask": free_BC, "advantages": batch["advantages"] * free_BC.sum(-1) / mask_BC.sum(-1)}
        loss = self._compute_loss(lambda: log_probs_BC, batch)
        del self._metrics["train"]["entropy"]  # it was not computed
        if not self._trains_choice:
            return loss
        skips_GC = log_probs_BC[self.num_generations - 1 :: self.num_generations]
        log_p_skip_G = skips_GC[:, self.packed.prompter.forcing.decision].sum(-1)
        choice = decision_loss(log_p_skip_G, log_p_skip_G.new_tensor([group.gain for group in groups]))
        return loss + choice / self.current_gradient_accumulation_steps

    def _advantages(self, groups: list[Group]) -> list[float]:
        return [value for group in groups for value in group.advantages(scaled=self.scale_rewards == "group")]

    def _get_per_token_logps_and_entropies(self, model: Any, *_: Any, **__: Any) -> tuple[Tensor, Tensor, None]:
        """`model` is the scorer that `compute_loss` hands to TRL's loss."""
        log_probs_BC = model()
        return log_probs_BC, torch.zeros_like(log_probs_BC), None

    @torch.no_grad()
    def _reference_log_probs(self, groups: list[Group]) -> Tensor:
        if self._reference is not None:
            return self._log_probs(self._reference, self.ref_model, groups)
        model = self.accelerator.unwrap_model(self.model)
        with use_adapter(model, "ref" if "ref" in model.peft_config else None):
            return self._log_probs(self.packed, self.model, groups)

    def _log_probs(self, packed: PackedModel, wrapped: Any, groups: list[Group]) -> Tensor:
        """[B, C]. Without a KL term a row with no advantage has no gradient: it gets zeros, and counts in the mean."""
        rows = [(group.prompt, ids) for group in groups for ids in group.completions]
        needed = [bool(self.beta or advantage) for advantage in self._advantages(groups)]
        if self._trains_choice:  # each group's last skip gives the probability of the choice
            needed[self.num_generations - 1 :: self.num_generations] = [True] * len(groups)
        needed[0] = needed[0] or not any(needed)  # the backward pass needs something to run through
        with self.accelerator.autocast():
            scored = packed.log_probs(
                wrapped, [r for r, keep in zip(rows, needed, strict=True) if keep], self.temperature
            )
        pending = iter(scored)
        filled = [
            next(pending) if keep else scored[0].new_zeros(len(row[1])) for row, keep in zip(rows, needed, strict=True)
        ]
        return pad_sequence(filled, batch_first=True)
