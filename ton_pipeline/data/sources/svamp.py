"""Word problems in text alone: MAWPS (Koncel-Kedziorski et al., 2016) to train on, and SVAMP (Patel et al., 2021).

Each has an equation, whose steps become its thought.
"""

import csv
import math
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Svamp
from ton_pipeline.data.sources.published import published
from ton_pipeline.errors import TonError

ADDRESS = "https://github.com/arkilpatel/SVAMP"
MAWPS = {"train": "train.csv", "validation": "dev.csv"}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
Reader = Callable[[Iterator[str], list[str]], float]


def read(options: Svamp, context: Context) -> Iterator[Row]:
    root = context.project.path(options.path)
    files = {split: root / "mawps" / name for split, name in MAWPS.items()}
    context.require(
        (root / "SVAMP.json", f"SVAMP.json of {ADDRESS}"),
        *((file, f"data/cv_mawps/fold0/{file.name} of {ADDRESS}") for file in files.values()),
    )
    for split, file in files.items():
        yield from _mawps(file, split)
    with published(root / "SVAMP.json") as problems:
        for problem in problems:
            row = _row(f"{problem['Body']} {problem['Question']}", problem["Equation"], _infix, problem["Answer"])
            row.split, row.where = "test", f"SVAMP.json {problem['ID']}"
            yield row


def _mawps(file: Path, split: str) -> Iterator[Row]:
    """The rows of a MAWPS file, whose text has `number0` in place of the first number, and so on."""
    with file.open(encoding="utf-8-sig", newline="") as opened:
        for line, problem in enumerate(csv.DictReader(opened), 2):
            try:
                numbers = [_written(float(number)) for number in problem["Numbers"].split()]
                question, equation = (_filled(problem[name], numbers) for name in ("Question", "Equation"))
                row = _row(question, equation, _prefix, float(problem["Answer"]))
            except (AttributeError, IndexError, KeyError, ValueError) as error:
                raise TonError(f"{file} is not in the published layout, at line {line} ({error!r}).") from error
            row.split, row.where = split, f"{file.name} line {line}"
            yield row


def _filled(text: str, numbers: list[str]) -> str:
    return re.sub(r"number(\d+)", lambda found: numbers[int(found[1])], text)


def _row(question: str, equation: str, reader: Reader, answer: float) -> Row:
    """A problem whose equation does not give its answer has no thought."""
    steps: list[str] = []
    try:
        solved = math.isclose(reader(iter(equation.split()), steps), answer, rel_tol=1e-6)
    except (KeyError, StopIteration, ValueError, ZeroDivisionError):
        solved = False
    spaced = re.sub(r" (?=[.,?!;:](?: |$)|'s\b|n't\b)|(?<=\$) ", "", question)
    thought = " ".join(steps) if solved else None
    return Row([], spaced, _written(answer), thought=thought, columns={"steps": len(steps)})


def _prefix(words: Iterator[str], steps: list[str]) -> float:
    if (word := next(words)) not in _OPERATORS:
        return float(word)
    return _step(_prefix(words, steps), word, _prefix(words, steps), steps)


def _infix(words: Iterator[str], steps: list[str]) -> float:
    """Evaluates an infix equation, in which every operation has its own brackets, and records its steps."""
    if (word := next(words)) != "(":
        return float(word)
    result = _step(_infix(words, steps), next(words), _infix(words, steps), steps)
    next(words)
    return result


def _step(left: float, sign: str, right: float, steps: list[str]) -> float:
    result: float = _OPERATORS[sign](left, right)
    steps.append(f"{_written(left)} {sign} {_written(right)} = {_written(result)}.")
    return result


def _written(number: float) -> str:
    return f"{number:.12g}"
