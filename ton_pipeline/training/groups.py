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
from ton_pipeline.plugins import load_plugin
from ton_pipeline.store.tables import Record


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

    @property
    def flat(self) -> bool:
        """No reward spread, so nothing to learn from but the KL term."""
        return min(self.rewards) == max(self.rewards)

    def advantages(self, *, scaled: bool) -> list[float]:
        if self.flat:
            return [0.0] * len(self.rewards)
        mean, spread = fmean(self.rewards), (stdev(self.rewards) + 1e-4 if scaled else 1.0)
        return [(reward - mean) / spread for reward in self.rewards]


class Judge:
    """Rewards each group, and keeps its rollouts. The paper's reward is format plus outcome, with no length term."""

    def __init__(self, settings: Grpo, scorer: Scorer, prompter: Prompter, rollouts: list[Record]) -> None:
        self.settings, self.scorer, self.prompter, self.rollouts = settings, scorer, prompter, rollouts
        self.own_rewards = [load_plugin(scorer.project, reference) for reference in settings.rewards]
        self._groups: list[list[Record]] = []

    def __call__(self, step: int, task: Task, generations: Sequence[Generation]) -> Group:
        records = [{"step": step, **self._rollout(task, generation)} for generation in generations]
        self._groups.append(records)
        rewards = [record["reward"] for record in records]
        return Group(task.prompt, [g.ids for g in generations], rewards, [g.log_probs for g in generations])

    def _rollout(self, task: Task, generation: Generation) -> Record:
        example, text = task.example, self.prompter.decode(generation.ids)
        completion, match = self.scorer.score(example.kind, text, example.answer, task.prompt.frame, bare_answers=False)
        reward = completion.format_ok + match.outcome
        if completion.skipped:
            reward += self.settings.skip_reward + self.settings.skip_bonus * match.correct
        return {
            "example_id": example.example_id,
            "completion": text,
            "reward": reward + sum(float(own(completion, example)) for own in self.own_rewards),
            "skipped": completion.skipped,
            "correct": match.correct,
            "format_ok": completion.format_ok,
            "truncated": generation.truncated,
            "completion_tokens": len(generation.ids),
        }

    def end_step(self, step: int) -> Record:
        """Adds every rank's groups to `rollouts`, and returns the step's figures."""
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
        figures = {
            name: fmean(record[column] for group in groups for record in group) for name, column in means.items()
        }
        return {**figures, "flat_group_rate": fmean(len({r["reward"] for r in group}) == 1 for group in groups)}
