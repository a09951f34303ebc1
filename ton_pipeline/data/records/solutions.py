"""Takes a worked solution or a reply apart into its working and its answer, and tells a short answer from prose.

It is stricter than the scorer's reader of replies, and stands apart from it: a doubtful gold is better rejected than
guessed, and a change to the scorer must not change what a model was trained on.
"""

import re

from ton_pipeline.answers.choices import labelled
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.numbers import has_value
from ton_pipeline.answers.text import unwrapped
from ton_pipeline.data.rows import BadRecordError

_THOUGHT = "(?:seed:)?(?:think|thinking|thought|reasoning)"
_OPENING = re.compile(
    rf"<{_THOUGHT}>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|start_thinking)\|>|<\|channel\|>analysis<\|message\|>",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    rf"</{_THOUGHT}>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|end_thinking)\|>"
    r"|<\|end\|>(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_AROUND_REPLY = re.compile(r"</?(?:output|response|solution)>|<\|\w+\|>", re.IGNORECASE)
_BOXED = re.compile(
    r"\\(?:boxed|fbox|framebox)(?:\s*\{((?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*)\}"
    r"| +(-?\d+(?:\.\d+)?|\w\b))"
)
_CONCLUSION = re.compile(
    r"(?:^####(?!#)|\b(?:final |correct )?answer(?: is\b:?|\**:\**)|\bfinal answer\**\n"
    r"|\b(?:antwort|réponse|respuesta|resposta|risposta|ответ) ?\**:\**|(?:答案|答え)(?:[是为は][:：]?|[:：]))"
    r"\s*(\S[^\n]{0,59})\Z",
    re.IGNORECASE | re.MULTILINE,
)
_REASON = re.compile(r",? (?:because|since) |, (?:as|which) ")
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_VERB = re.compile(r"\b(?:is|are|was|were|has|have|equals|gives|get|so|because|therefore|thus)\b")
_SUBJECT = re.compile(r"(?:The|There|It|He|She|They|We|You|I) [a-z\d]")
_SENTENCE_BREAK = re.compile(r"[^\W\d_]{3}[.!?]\s+\w|\d[.!?]\s+[A-Z][a-z]|\n")


def final_answer(text: str) -> tuple[str | None, str]:
    """The answer that a text marks as its result, if it marks one, and the working. After a thought, all is answer."""
    text = text.strip()
    thought, reply = split_thought(text)
    if "<" in text and (tagged := read_completion(text, actions=True)).answer is not None:
        return final_answer(tagged.answer)[0] or tagged.answer, tagged.thought or thought or ""
    if thought is not None:
        return final_answer(reply)[0] or (unwrapped(reply) if _BOXED.search(reply) else reply), thought
    if _OPENING.match(text):
        raise BadRecordError("the thought never ends, so there is no answer")
    if (boxes := ["".join(groups) for groups in _BOXED.findall(text)]) and re.search(r"\w", _BOXED.sub("", text)):
        if len({box.replace(" ", "") for box in boxes}) > 1:
            raise BadRecordError("the worked solution has several different boxed answers")
        return boxes[0].strip(), text
    if found := _CONCLUSION.search(text):
        working = re.sub(r"<<[^<>]*>>", "", text[: found.start()]).strip()  # GSM8K's notes for a calculator
        sentence = working if found[0].startswith("#") else text
        answer = _REASON.split(found[1])[0].strip().removesuffix(".").removesuffix("。").strip("* ")
        if re.search(r"\d or \d|\b[A-J]\)? or \(?[A-J]\b", answer):
            raise BadRecordError(f"the worked solution ends in rival answers: {answer}")
        return answer, sentence if _length(working) > 3 else ""
    if answer := _in_bold(text):
        return answer, text if _SENTENCE_BREAK.search(text) else ""
    return None, ""


def split_thought(text: str) -> tuple[str | None, str]:
    """The thought that a text starts with, and the reply after it. A template may have written the opening mark."""
    parts = _CLOSING.split(text, maxsplit=2)
    if len(parts) != 2:
        return None, text
    opening = _OPENING.match(thought := parts[0].lstrip())
    return thought[opening.end() if opening else 0 :], _AROUND_REPLY.sub("", parts[1]).strip()


def _in_bold(text: str) -> str | None:
    """The one number or letter that the closing sentence sets in bold."""
    last = text.rpartition("\n")[2]
    bold = _BOLD.findall(last)
    if len(bold) != 1 or last.startswith("**") or re.search(r"\b(?:not|or)\b", last):
        return None
    return str(bold[0]) if has_value(bold[0]) or (len(bold[0]) <= 3 and labelled(bold[0])) else None


def is_prose(answer: str, question: str) -> bool:
    """Whether an answer is a sentence or more. One that is made of the question's own words is a quote or a list."""
    words = _words(answer)
    if sum(len(word) > 1 and word.isalpha() for word in words) < 3 or set(words) <= set(_words(question)):
        return False
    length, ends = len(words), answer.endswith((".", "!", "?", "。", "！"))
    has_verb = bool(_VERB.search(answer))
    is_sentence = (ends and (has_verb or length > 3)) or (has_verb and length > 3)
    is_sentence |= bool(_SUBJECT.match(answer)) and (length > 5 or not answer.startswith("The "))
    return is_sentence or length > 12 or (length > 7 and bool(_SENTENCE_BREAK.search(answer)))


def is_text(cell: str) -> bool:
    """Whether a cell holds running text, as opposed to a name, a code or a label."""
    length = _length(cell)
    return length > 7 or (length > 2 and cell.rstrip().endswith((".", "!", "?", ":", "。", "？")))


def _words(text: str) -> list[str]:
    """In scripts that have no spaces, two characters count as a word."""
    chunks = re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\s\u3000-\u9fff]+", text.casefold())
    return [chunk.strip(".,;:!?\"'()") for chunk in chunks]


def _length(text: str) -> int:
    return len(_words(text))
