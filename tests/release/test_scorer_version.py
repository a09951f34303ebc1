"""Stored scores go stale only when the scorer's version is raised, so its grades must not change without that."""

from dataclasses import astuple

from ton_pipeline.answers.agreement import short_answer
from ton_pipeline.answers.scoring import VERSION, Scorer
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project

# If the grades change, raise `VERSION` and add a line. Never edit the line of a version that has been released.
GRADES = {2: "1f80eb2e6a5fd6b0d43493697c8a8ccd"}

ASKED = "Of 30 figs, how many dozen are ripe on 28/02/2021?\nA. 12\nB. fig\nC. 0.5"
GOLDS = {
    "number": ["12", "0.5", "12 cm", "(1, 2)", "1, 2"],
    "text": ["fig", "yes", "012", "2x+2", "3 April 2021", "16:15"],
    "choice": ["B", "A, B"],
    "point": ["[0.5, 0.5]"],
    "action": ['{"action": "home"}'],
}
ANSWERS = [
    *(
        "12",
        "12.0",
        "012",
        "twelve",
        "$12",
        "12 m",
        "12 cm",
        "12 figs",
        "12 dozen",
        "1,2",
        "2 and 1",
        "(1,2)",
        "12 or 1",
    ),
    *(
        "1/2",
        "50%",
        r"\frac{2}{4}",
        r"\sqrt{144}",
        "x = 12",
        "2(x+1)",
        "9^{9^9}",
        "B",
        "(b)",
        "B. 12",
        "A and B",
        "not B",
    ),
    *(
        "Fig.",
        "the fig",
        "True",
        "Yes, it is.",
        "03/04/2021",
        "4:15 pm",
        "[0.6, 0.5]",
        "[0.7, 0.5]",
        "{'action': 'HOME'}",
    ),
]
REPLIES = [
    *("@", "<answer>@</answer>", "<answer>@</answer><answer>@</answer>", r"So \boxed{@}.", r"\boxed{7} or \boxed{@}"),
    *(r"\boxed{7}. Oops: \boxed{@}", "Antwort: @", "The answer is @ because of 7.", "Of 30, it is **@**.", "7\n#### @"),
]


def test_the_grades_are_those_of_this_version():
    replies = [reply.replace("@", answer) for reply in REPLIES for answer in ANSWERS]
    texts = [
        *replies[: len(ANSWERS)],
        *(f"<think>7</think>{reply}" for reply in replies),
        "<think>12",
        "<think></think>",
    ]
    grades = [short_answer(text, ASKED) for text in texts]
    for index, text in enumerate(texts):
        scorer = Scorer(Project(None), native=index % 3 == 0)
        for kind, golds in GOLDS.items():
            scored = [scorer.score(kind, text, gold, question=ASKED) for gold in golds]
            grades.append([astuple(scored[0][0]), [astuple(match) for _, match in scored]])
    assert digest(grades) == GRADES.get(VERSION), "The grades changed. Raise `VERSION` in answers/scoring.py."
