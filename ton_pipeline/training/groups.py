"""Rewards and advantages of a group: one prompt and its completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import Example
from ton_pipeline.engines.interface import Generation
from ton_pipeline.execution import ranks
from ton_pipeline.experiment.schema import Grpo
from ton_pipeline.models.prompter import Ids, Prompt, Prompter
from ton_pipeline.store.tables import Record
from ton_pipeline.training.rewards import Reward
from ton_pipeline.training.routing import group_modes


@dataclass(frozen=True)
class Task:
    example: Example
    prompt: Prompt


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    completions: list[Ids]
    rewards: list[float]
    sampled_log_probs: list[tuple[float, ...]]
    """As another engine than the trainer computed them. Otherwise empty."""
    forced: list[int] | None = None
    """In a routed group, how many tokens of each completion were forced. Its thoughts come first, then its skips."""

    def advantages(self, *, scaled: bool) -> list[float]:
        """In a routed group a completion competes within its own mode, and the choice of mode has its own loss."""
        if self.forced is None:
            return _standardised(self.rewards, scaled)
        half = len(self.rewards) // 2
        return _standardised(self.rewards[:half], scaled) + _standardised(self.rewards[half:], scaled)

    @property
    def gain(self) -> float:
        """What thinking earned over skipping in a routed group, after its price."""
        half = len(self.rewards) // 2
        return fmean(self.rewards[:half]) - fmean(self.rewards[half:])


def _standardised(rewards: list[float], scaled: bool) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), (stdev(rewards) + 1e-4 if scaled else 1.0)
    return [(reward - mean) / spread for reward in rewards]


class Judge:
    """Rewards each group, and keeps its rollouts."""

    def __init__(self, settings: Grpo, scorer: Scorer, prompter: Prompter, rollouts: list[Record]) -> None:
        self.settings, self.prompter, self.rollouts = settings, prompter, rollouts
        self.reward = Reward(settings, scorer)
        self._groups: list[list[Record]] = []

    def __call__(self, step: int, task: Task, generations: Sequence[Generation]) -> Group:
        price, size = self.settings.think_price, len(generations)
        modes = group_modes(size, routed=price is not None)
        records = [{"step": step, "mode": m, **self._rollout(task, g)} for m, g in zip(modes, generations, strict=True)]
        forced = None
        if price is not None:
            forcing = self.prompter.forcing
            forced, p_skip = (
                [len(forcing.steer(mode)[0]) for mode in modes],
                forcing.p_skip(generations[-1].forced_log_probs),
            )
            for record in records:
                thinks = record["mode"] == "think"
                record["reward"] -= price * thinks
                record["weight"] = 2 * (1 - p_skip if thinks else p_skip)
        self._groups.append(records)
        rewards = [record["reward"] for record in records]
        return Group(task.prompt, [g.ids for g in generations], rewards, [g.log_probs for g in generations], forced)

    def _rollout(self, task: Task, generation: Generation) -> Record:
        text = self.prompter.decode(generation.ids)
        return {
            "example_id": task.example.example_id,
            "completion": text,
            **self.reward(task.example, text, task.prompt.frame),
            "truncated": generation.truncated,
            "completion_tokens": len(generation.ids),
        }

    def end_step(self, step: int) -> Record:
        """Adds every rank's groups to `rollouts`, and returns the step's figures.

        Forced rollouts are weighted by the model's own chance of their mode, so the figures are those of its choices.
        """
        groups, self._groups = [group for own in ranks.gather(self._groups) for group in own], []
        self.rollouts += (record for group in groups for record in group)
        means = {
            "reward": "reward",
            "skip_rate": "skipped",
            "accuracy": "correct",
            "format_rate": "format_ok",
            "truncated_rate": "truncated",
            "mean_tokens": "completion_tokens",
        }
        records = [record for group in groups for record in group]
        weights = [record.get("weight", 1) for record in records]
        figures = {name: fmean([record[column] for record in records], weights) for name, column in means.items()}
        return {**figures, "flat_group_rate": fmean(len({r["reward"] for r in group}) == 1 for group in groups)}
