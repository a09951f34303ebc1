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
        """A completion competes within its own mode. The stage `choice` decides between the modes."""
        modes = {rollout.mode for rollout in self.rollouts}
        pending = {mode: iter(_standardised(self.rewards(mode), scaled)) for mode in modes}
        return [next(pending[rollout.mode]) for rollout in self.rollouts]


def group_modes(size: int, *, both_modes: bool) -> list[str]:
    """The mode of each rollout. Before a choice is fitted, which the paper does not do, half are forced each way."""
    return ["think"] * (size // 2) + ["skip"] * (size // 2) if both_modes else ["auto"] * size


def _standardised(rewards: list[float], scaled: bool) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), (stdev(rewards) + 1e-4 if scaled else 1.0)
    return [(reward - mean) / spread for reward in rewards]


class RolloutLog:
    """The records of the rollouts so far, and each step's metrics."""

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
        return {**metrics, "flat_group_rate": fmean(map(_is_flat, groups))}


def _is_flat(group: list[Record]) -> bool:
    """Whether every advantage is zero: the rewards are equal within each mode, where completions compete."""
    return len({(record["mode"], record["reward"]) for record in group}) == len({record["mode"] for record in group})


class GroupRewards:
    """Turns a prompt's generations into a group with rewards."""

    def __init__(
        self, settings: Grpo, scorer: Scorer, prompter: Prompter, log: RolloutLog, *, both_modes: bool = False
    ) -> None:
        self.prompter, self.log = prompter, log
        self.modes = group_modes(settings.generations, both_modes=both_modes)
        self.reward = Reward(scorer, settings.rewards, settings.skip_bonus, settings.skip_reward)

    def __call__(self, step: int, task: Task, generations: Sequence[Generation]) -> Group:
        forcing, records, rollouts = self.prompter.forcing, [], []
        for mode, generation in zip(self.modes, generations, strict=True):
            try:
                records.append({"step": step, "mode": mode, **self._rollout(task, generation)})
            except TonError as error:
                raise TonError(f"At step {step}, {error}") from error
            forced = len(forcing.steer(mode)[0])
            rollouts.append(Rollout(generation.ids, records[-1]["reward"], mode, forced, generation.log_probs))
        if "skip" in self.modes:
            p_skip = forcing.p_skip(generations[self.modes.index("skip")].forced_log_probs)
            for record in records:
                record["weight"] = 2 * (p_skip if record["mode"] == "skip" else 1 - p_skip)
        self.log.groups.append(records)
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
