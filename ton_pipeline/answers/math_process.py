"""Runs math-verify in a process of its own, under a limit of CPU time for each comparison.

The library's own limit works only in the main thread, and cannot interrupt one huge multiplication. Here the kernel
ends the process, and the next comparison starts another. CPU time is counted, so a busy machine changes no grade.
"""

import ast
import atexit
import functools
import json
import logging
import operator
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal

from ton_pipeline.errors import TonError

CPU_SECONDS = 3.0
Comparison = Literal["strict", "paper"]
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


@functools.lru_cache(maxsize=10_000)
def compare(comparison: Comparison, answer: str, gold: str) -> bool | None:
    """None where the time ran out. `strict` takes two LaTeX expressions, and `paper` a whole completion."""
    return _client_of(os.getpid()).ask([comparison, answer, gold])


class _Client:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, request: list[str]) -> bool | None:
        with self._lock:
            reply = ""
            try:
                process = self._process if self._process and self._process.poll() is None else self._start()
                assert process.stdin and process.stdout
                print(json.dumps(request), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                if not reply:  # after an interrupt too, or the next request would get this one's reply
                    self._stop()
            return reply.strip() == "True" if reply else None

    def _start(self) -> "subprocess.Popen[str]":
        self._stop()
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise TonError("math-verify did not start, for the reason above. Install ton-pipeline again.")
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


@functools.cache
def _client_of(process_id: int) -> _Client:
    """A forked process must not share its parent's pipes."""
    return _Client()


def _strict(answer: str, gold: str) -> bool:
    """The library rounds numbers to a few decimal places, which makes all small ones equal. So values go by ratio."""
    import sympy
    from latex2sympy2_extended import latex2sympy
    from math_verify import verify

    given, wanted = (latex2sympy(text, is_real=True, normalization_config=None) for text in (answer, gold))
    if all(isinstance(each, sympy.Expr) and each.is_number and not each.is_Matrix for each in (given, wanted)):
        tolerance = 1e-12 if given.has(sympy.Float) or wanted.has(sympy.Float) else 1e-50
        given, wanted = given.evalf(60), wanted.evalf(60)
        if given.is_finite and wanted.is_finite:
            return bool(abs(given - wanted) <= tolerance * abs(wanted))
        return given == wanted and given in (sympy.oo, -sympy.oo)
    return bool(verify(wanted, given, float_rounding=12, allow_set_relation_comp=True, timeout_seconds=None))


def _paper(text: str, gold: str) -> bool:
    from math_verify import parse, verify

    # math-verify overlooks a number that touches a tag, so a skip would score 0. The authors pad their tags.
    padded = re.sub(r"</?(?:think|answer|action)>", r" \g<0> ", text)
    answer = parse(text, parsing_timeout=None) or parse(padded, parsing_timeout=None)
    return bool(verify(answer, parse(gold, parsing_timeout=None), timeout_seconds=None))


def forbid_evaluation() -> None:
    """Replaces sympy's `parse_expr`, which runs its text through `eval`, in the two places that the library reaches it.

    `sympify` calls it for each number in LaTeX, and math-verify for arithmetic outside LaTeX.
    """
    import math_verify.parser
    import sympy

    def atom(text: str, *_: Any, **__: Any) -> Any:
        if text.isidentifier():  # sympy names its own units so, when it imports them
            return sympy.Symbol(text)
        return sympy.Integer(int(text)) if text.isdecimal() else sympy.Float(text)

    def arithmetic(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float()):
                return atom(repr(node.value))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return -arithmetic(node.operand) if isinstance(node.op, ast.USub) else arithmetic(node.operand)
            case ast.BinOp():
                with sympy.evaluate(False):
                    return _OPERATORS[type(node.op)](arithmetic(node.left), arithmetic(node.right))
        raise ValueError("not arithmetic")

    sympy.parsing.sympy_parser.parse_expr = atom
    math_verify.parser.parse_expr = lambda text, **_: arithmetic(ast.parse(text.strip(), mode="eval").body)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its parent's pipe
    logging.disable()
    forbid_evaluation()
    _strict("(x+1)^2", "x^2+1")  # sympy imports much at its first use, which must not count against an answer
    os.close(2)
    print("ready", flush=True)
    for line in sys.stdin:
        comparison, answer, gold = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            equal = {"strict": _strict, "paper": _paper}[comparison](answer, gold)
        except Exception:  # the parser raises plain exceptions for text that is not mathematics
            equal = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(equal, flush=True)


if __name__ == "__main__":
    _serve()
