"""TRL's GRPO trainer, with each image, prompt and distinct token computed once.

TRL keeps the optimizer loop and the reference model. This class makes the rollouts and computes the loss. With a
`PlainModel` it computes each sequence whole, for the families that have no fast path.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import seed_of
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sequences import Engine, Request
from ton_pipeline.training import losses
from ton_pipeline.training.grpo.groups import Group, GroupRewards, Rollout, Task
from ton_pipeline.training.weights import shard

MOST_ENGINE_GAP = 1.0
"""In nats a token. The mean gap estimates the KL divergence between the two, which rounding keeps far below this."""


def _unused_reward(**_: Any) -> list[float]:
    raise AssertionError("TRL asks for a reward function, but this trainer computes the rewards")


@dataclass
class _Pass:
    groups: list[Group]
    old_BC: Tensor | None = None
    """The log-probabilities under the weights that sampled them. The first step on the batch sets them."""
    reference_BC: Tensor | None = None


class PackedGrpoTrainer(GRPOTrainer):
    def __init__(
        self,
        model: Any,
        packed: PackedModel | PlainModel,
        prompter: Prompter,
        engine: Engine,
        tasks: Sequence[Task],
        order: list[int],
        args: GRPOConfig,
        reward_group: GroupRewards,
        *,
        sharded: bool = False,
    ) -> None:
        """`order` names the task of each place that remains in the run."""
        if sharded and isinstance(packed, PackedModel):
            shard(packed)
        # TRL builds a full-tuning reference with the policy's attention, so that too is ours.
        places = math.ceil(args.max_steps / args.num_iterations) * args.generation_batch_size // args.num_generations
        dataset = Dataset.from_dict({"place": range(places - len(order), places), "row": order})
        super().__init__(model, _unused_reward, args, train_dataset=dataset, processing_class=prompter.processor)
        self.packed, self.engine, self.tasks, self.reward_group = packed, engine, tasks, reward_group
        self._batch: list[_Pass] = []
        self._passes: list[_Pass] = []
        self._forcing = prompter.forcing
        self._kl: list[float] = []
        self._reference: PackedModel | PlainModel | None = None
        if self.ref_model is not None and isinstance(packed, PlainModel):
            self._reference = PlainModel(self.accelerator.unwrap_model(self.ref_model), prompter)
        elif self.ref_model is not None and isinstance(packed, PackedModel):
            self._reference = prompter.packed(self.accelerator.unwrap_model(self.ref_model), packed.cache)
            if sharded:
                shard(self._reference)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """The groups of the next pass. TRL hands every pass of a step the same batch, with each row G times."""
        if not self._passes and self.state.global_step % self.num_iterations == 0:
            groups = self._roll_out(generation_batch[:: self.num_generations])
            size = self.args.per_device_train_batch_size // self.num_generations
            self._batch = [_Pass(groups[start : start + size]) for start in range(0, len(groups), size)]
        self._passes = self._passes or list(self._batch)
        return self._passes.pop(0)

    def _roll_out(self, batch: list[dict[str, int]]) -> list[Group]:
        size, tasks = self.num_generations, [self.tasks[item["row"]] for item in batch]
        requests = [
            Request(task.prompt, seed_of(self.args.seed, item["place"], sample), *self._forcing.steer(mode))
            for task, item in zip(tasks, batch, strict=True)
            for sample, mode in enumerate(self.reward_group.modes)
        ]
        self.model.eval()
        with self.accelerator.autocast():
            generations = self.engine.generate(requests, self.max_completion_length, self.temperature)
        self.model.train()
        step = self.state.global_step + 1
        return [self.reward_group(step, task, generations[i * size : (i + 1) * size]) for i, task in enumerate(tasks)]

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        groups: list[Group] = inputs.groups
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        if self.beta and inputs.reference_BC is None:
            inputs.reference_BC = self._reference_log_probs(groups)
        log_probs_BC = self._log_probs(self.packed, model, groups)
        old_BC = inputs.old_BC = log_probs_BC.detach() if inputs.old_BC is None else inputs.old_BC
        length_B = log_probs_BC.new_tensor([len(rollout.ids) for rollout in rollouts])
        forced_B = log_probs_BC.new_tensor([rollout.forced for rollout in rollouts])
        place_C = torch.arange(log_probs_BC.shape[1], device=log_probs_BC.device)
        sampled_BC = (forced_B[:, None] <= place_C) & (place_C < length_B[:, None])

        advantage_B, bounds = old_BC.new_tensor(self._advantages(groups)), (1 - self.epsilon_low, 1 + self.epsilon_high)
        token_loss_BC = losses.policy_loss(log_probs_BC, advantage_B, old_BC, bounds)
        if any(rollout.engine_log_probs for rollout in rollouts):
            engine_BC, most = _engine_log_probs(rollouts, old_BC), self.args.vllm_importance_sampling_clip_max
            _refuse_other_weights((engine_BC - old_BC)[sampled_BC] * min(1, self.temperature))
            token_loss_BC = token_loss_BC * losses.importance_weights(old_BC, engine_BC, most)
        if self.beta:
            kl_BC = losses.kl_penalty(log_probs_BC, inputs.reference_BC)
            if self.args.use_bias_correction_kl:
                kl_BC = kl_BC * losses.probability_ratio(log_probs_BC, old_BC)
            token_loss_BC = token_loss_BC + self.beta * kl_BC
            total, count = self.accelerator.reduce(torch.stack([kl_BC.detach()[sampled_BC].sum(), sampled_BC.sum()]))
            self._kl.append(float(total / count.clamp(min=1)))
        if self.args.loss_type == "dr_grpo":
            length_B = torch.full_like(length_B, self.max_completion_length)
        loss = losses.grpo_loss(token_loss_BC, sampled_BC, length_B)
        return loss / self.current_gradient_accumulation_steps

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        passes, self._kl = self._kl, []
        super().log(logs | ({"kl": fmean(passes)} if passes else {}), start_time)

    def _advantages(self, groups: list[Group]) -> list[float]:
        return [value for group in groups for value in group.advantages(scaled=self.scale_rewards == "group")]

    @torch.no_grad()
    def _reference_log_probs(self, groups: list[Group]) -> Tensor:
        if self._reference is not None:
            return self._log_probs(self._reference, self.ref_model, groups)
        model = self.accelerator.unwrap_model(self.model)
        with use_adapter(model, "ref" if "ref" in model.peft_config else None):
            return self._log_probs(self.packed, self.model, groups)

    def _log_probs(self, packed: PackedModel | PlainModel, wrapped: Any, groups: list[Group]) -> Tensor:
        """[B, C]. Without a KL term a row with no advantage has no gradient: it gets zeros, and counts in the mean."""
        rows = [(group.prompt, rollout.ids) for group in groups for rollout in group.rollouts]
        needed = [bool(self.beta or advantage) for advantage in self._advantages(groups)]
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


def _refuse_other_weights(gaps_N: Tensor) -> None:
    """An engine that has misread the weights samples tokens that the trainer finds far less likely than it does."""
    if (gap := float(gaps_N.mean())) > MOST_ENGINE_GAP:
        raise TonError(
            f"vLLM's log-probabilities are {gap:.1f} above the trainer's on average, so it does not run the model "
            "that is being trained. Set `grpo.engine: transformers` and `evaluate.engine: transformers`."
        )


def _engine_log_probs(rollouts: list[Rollout], log_probs_BC: Tensor) -> Tensor:
    """An engine scores a completion's last tokens. The trainer's own values stand in for the others."""
    engine_BC = log_probs_BC.detach().clone()
    for engine_C, rollout in zip(engine_BC, rollouts, strict=True):
        end = len(rollout.ids)
        engine_C[end - len(rollout.engine_log_probs) : end] = engine_C.new_tensor(rollout.engine_log_probs)
    return engine_BC
