"""The reward of one completion."""

from ton_pipeline.answers.points import Frame
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import Example
from ton_pipeline.experiment.schema import Grpo
from ton_pipeline.plugins import load_plugin
from ton_pipeline.store.tables import Record


class Reward:
    """The paper's reward is format plus outcome, with no length term. Bonuses and the user's own rewards add to it."""

    def __init__(self, settings: Grpo, scorer: Scorer) -> None:
        self._settings, self._scorer = settings, scorer
        self._own = [load_plugin(scorer.project, reference) for reference in settings.rewards]

    def __call__(self, example: Example, text: str, frame: Frame) -> Record:
        completion, match = self._scorer.score(
            example.kind, text, example.answer, frame, example.question, bare_answers=False
        )
        reward = completion.format_ok + match.outcome
        if completion.skipped:
            reward += self._settings.skip_reward + self._settings.skip_bonus * match.correct
        return {
            "reward": reward + sum(float(own(completion, example)) for own in self._own),
            "skipped": completion.skipped,
            "correct": match.correct,
            "format_ok": completion.format_ok,
        }
