"""The score that the paper's scripts give, for comparing with published numbers and for nothing else."""

import json
import logging
import os
import select
import subprocess
import sys
from types import TracebackType
from typing import Self

from ton_pipeline.answers import actions
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.completion import TAG, Completion
from ton_pipeline.answers.points import Frame
from ton_pipeline.answers.scoring import Match

SECONDS = 3.0


class PaperScorer:
    """math-verify's own time limit fails in threads, so it runs in a process that can be killed."""

    def __init__(self) -> None:
        self.timeouts = 0
        self._process: subprocess.Popen[str] | None = None
        self._known: dict[tuple[str, str], bool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stop()

    def correct(self, kind: str, completion: Completion, gold: str, frame: Frame, strict: Match) -> bool:
        """Kinds that the paper does not have keep their strict score."""
        if kind == "number":
            pairs = [(completion.text, answer) for answer in accepted(gold)]
            self._known.update({pair: self._verify(*pair) for pair in pairs if pair not in self._known})
            return any(self._known[pair] for pair in pairs)
        if kind == "action":
            answer = completion.text if completion.bare else completion.answer
            action, target = actions.read_action(answer or "", frame), actions.read_action(gold)
            return bool(action and target and actions.paper_match(action, target))
        return strict.correct

    def _verify(self, text: str, gold: str) -> bool:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        print(json.dumps([text, gold]), file=process.stdin, flush=True)
        if select.select([process.stdout], [], [], SECONDS)[0] and (reply := process.stdout.readline()):
            return reply.strip() == "True"
        self.timeouts += 1
        self._stop()
        return False

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        if not self._process.stdout.readline():  # importing sympy must not count against the first answer
            raise RuntimeError("math-verify did not start")
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _serve() -> None:
    import signal

    from math_verify import parse, verify

    logging.disable()
    os.close(2)
    verify(parse(r"$\frac{1}{2}$"), parse("0.5"))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(60)  # ends this process if its parent died during an endless calculation
        text, gold = json.loads(line)
        # math-verify overlooks a number that touches a tag, so a skip would score 0. The authors pad their tags.
        answer = parse(text, parsing_timeout=None) or parse(TAG.sub(r" \1 ", text), parsing_timeout=None)
        print(bool(verify(answer, parse(gold, parsing_timeout=None), timeout_seconds=None)), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
