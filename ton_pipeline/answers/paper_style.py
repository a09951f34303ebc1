"""The score that the paper's scripts give, for comparing with published numbers and for nothing else."""

from ton_pipeline.answers import actions, math_process
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.completion import Completion
from ton_pipeline.answers.points import Frame
from ton_pipeline.answers.scoring import Match


class PaperScorer:
    def __init__(self) -> None:
        self.timeouts = 0
        """How many comparisons ran out of time. They count as wrong."""

    def correct(self, kind: str, completion: Completion, gold: str, frame: Frame, strict: Match) -> bool:
        """Kinds that the paper does not have keep their strict score."""
        if kind == "number":
            verdicts = [math_process.compare("paper", completion.text, answer) for answer in accepted(gold)]
            self.timeouts += verdicts.count(None)
            return any(verdicts)
        if kind == "action":
            action, target = actions.read_action(completion.answer or "", frame), actions.read_action(gold)
            return bool(action and target and actions.paper_match(action, target))
        return strict.correct
