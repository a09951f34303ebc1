"""Rewards and advantages of a group: one prompt and its completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Generation, Ids, Prompt
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import ranks
from ton_pipeline.training.grpo.settings import Grpo


@dataclass(frozen=True)
class Task:
    example: Example
    prompt: Prompt


@dataclass(frozen=True)
class Rollout:
    ids: Ids
    reward: float
    mode: str
    forced: int
    """How many of its first tokens the mode forced."""
    engine_log_probs: tuple[float, ...]
    """Of its sampled tokens, as another engine than the trainer computed them. Otherwise empty."""


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    rollouts: list[Rollout]

    def rewards(self, mode: str | None = None) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if mode in (None, rollout.mode)]

    def advantages(self, *, scaled: bool) -> list[float]:
        """A completion competes within its own mode. The choice of mode has its own loss."""
        modes = {rollout.mode for rollout in self.rollouts}
        pending = {mode: iter(_standardised(self.rewards(mode), scaled)) for mode in modes}
        return [next(pending[rollout.mode]) for rollout in self.rollouts]

    @property
    def gain(self) -> float:
        """What thinking earned over skipping in a routed group, after its price."""
        return fmean(self.rewards("think")) - fmean(self.rewards("skip"))


def group_modes(size: int, *, routed: bool) -> list[str]:
    """Under the routed objective, which is not the paper's, each group tries both modes."""
    return ["think"] * (size // 2) + ["skip"] * (size // 2) if routed else ["auto"] * size


def _standardised(rewards: list[float], scaled: bool) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), (stdev(rewards) + 1e-4 if scaled else 1.0)
    return [(reward - mean) / spread for reward in rewards]


class RolloutLog:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.groups: list[list[Record]] = []
        """This rank's, in the current step."""
        self._last: list[list[Record]] = []

    def end_step(self, step: int) -> Record:
        """Adds every rank's groups to `records`, and returns the step's metrics.

        Forced rollouts are weighted by the model's own chance of their mode, so the metrics are those of its choices.
        """
        groups, self.groups = [group for own in ranks.gather(self.groups) for group in own], []
        self.records += (record for group in groups for record in group)
        groups = self._last = groups or self._last  # a further step on a batch has that batch's metrics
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
        metrics = {name: fmean([record[column] for record in records], weights) for name, column in means.items()}
        return {**metrics, "flat_group_rate": fmean(len({r["reward"] for r in group}) == 1 for group in groups)}


class GroupRewards:
    """Turns a prompt's generations into a group with rewards."""

    def __init__(self, settings: Grpo, scorer: Scorer, prompter: Prompter, log: RolloutLog) -> None:
        self.settings, self.prompter, self.log = settings, prompter, log
        self.reward = Reward(settings, scorer)

    def __call__(self, step: int, task: Task, generations: Sequence[Generation]) -> Group:
        price, size = self.settings.think_price, len(generations)
        modes = group_modes(size, routed=price is not None)
        try:
            records = [
                {"step": step, "mode": m, **self._rollout(task, g)} for m, g in zip(modes, generations, strict=True)
            ]
        except TonError as error:
            raise TonError(f"At step {step}, {error}") from error
        forcing = self.prompter.forcing if price is not None else None
        if forcing and price is not None:
            p_skip = forcing.p_skip(generations[modes.index("skip")].forced_log_probs)
            for record in records:
                thinks = record["mode"] == "think"
                record["reward"] -= price * thinks
                record["weight"] = 2 * (1 - p_skip if thinks else p_skip)
        self.log.groups.append(records)
        rollouts = [
            Rollout(g.ids, record["reward"], mode, len(forcing.steer(mode)[0]) if forcing else 0, g.log_probs)
            for g, record, mode in zip(generations, records, modes, strict=True)
        ]
        return Group(task.prompt, rollouts)

    def _rollout(self, task: Task, generation: Generation) -> Record:
        text = self.prompter.decode(generation.ids)
        return {
            "example_id": task.example.example_id,
            "completion": text,
            **self.reward(task.example, text, task.prompt.frame),
            "truncated": generation.truncated,
            "completion_tokens": len(generation.ids),
        }
