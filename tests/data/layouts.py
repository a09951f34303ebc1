"""Made-up records in the layouts of public reasoning data sets and of logs, each with what it must be read as."""

import json

from tests.helpers import ingest

Q = "A jug holds 4 litres. How many litres do 3 jugs hold?"
W = "Each jug holds four litres, and three times four is twelve."
LETTERED = f"{Q}\nA. 7\nB. 12\nC. 9"
PASSAGE = "The mill shut in May. It opened again in June."


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def chat(reply, question=Q, **fields):
    return {"messages": [user(question), assistant(reply, **fields)]}


def read(project, records, warnings=None, **keys):
    """The examples, by their questions, and the reasons of the rejects."""
    (project.root / "t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    examples, rejects = ingest(project, warnings, path="t.jsonl", **keys)
    return sorted(examples, key=lambda each: (each.question, each.answer)), [each["reason"] for each in rejects]


WITH_A_THOUGHT = {
    "a field for the thought": chat("12", reasoning_content=W),
    "no opening tag": chat(f"{W}\n</think>\n\n12"),
    "begin_of_thought": chat(
        f"<|begin_of_thought|>\n{W}\n<|end_of_thought|>\n<|begin_of_solution|>So \\boxed{{12}}.<|end_of_solution|>"
    ),
    "square brackets": chat(f"[THINK]{W}[/THINK]The answer is 12."),
    "channels": chat(
        f"<|channel|>analysis<|message|>{W}<|end|><|start|>assistant<|channel|>final<|message|>12<|return|>"
    ),
    "a channel for each message": {"messages": [user(Q), assistant(W, channel="analysis"), assistant("12")]},
    "a bare box": chat(f"<think>{W}</think>\n\\boxed{{12}}"),
    "a sentence": chat(f"<think>{W}</think>They hold **12** litres."),
    "a switch": chat(f"<think>{W}</think>12", f"{Q} /think"),
    "ShareGPT": {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": f"<think>{W}</think>12"}]},
    "prompt and completion": {"prompt": [user(Q)], "completion": [assistant("12", reasoning=W)]},
    "messages as input": {"input": [user(Q)], "output": f"<think>{W}</think>12", "reasoning": "on"},
    "messages that Python printed": {"messages": repr(chat("12", thinking=W)["messages"])},
    "a batch's result": {
        "custom_id": "r1",
        "request": {"model": "m", "messages": [user(Q)]},
        "response": {"status_code": 200, "body": {"choices": [{"message": assistant("12", reasoning=W)}]}},
    },
    "parts": {
        "request": {"model": "m", "messages": [user([{"type": "text", "text": Q}])]},
        "response": assistant([{"type": "thinking", "thinking": W}, {"type": "text", "text": "12"}]),
    },
    "a solution beside the answer": {"problem": Q, "solution": W, "answer": "12", "subject": "Algebra", "level": 1},
    "steps and a final answer": {"id": 1, "question": Q, "solution": [W], "final_answer": ["12"], "context": None},
    "a generated solution": {"problem": Q, "generated_solution": f"<think>{W}</think>12", "expected_answer": "12"},
    "a table and its messages": {"problem": Q, "answer": "12", "generations": [W]} | chat(f"<think>{W}</think>12.0"),
}
WITHOUT_A_THOUGHT = {
    "a batch's request": {"custom_id": "r1", "url": "/v1/chat", "body": {"messages": [user(Q)]}, "answer": "12"},
    "a request with a text": {"body": {"model": "m", "input": Q}, "answer": 12},
    "a prompt and a label": {"prompt": [user(Q)], "label": "12"},
    "preferences": {"prompt": Q, "chosen": [user(Q), assistant("12")], "rejected": [user(Q), assistant("7")]},
    "input and target": {"input": Q, "target": "12"},
    "Alpaca": {"instruction": Q, "input": "", "output": "12"},
    "a blank thought": chat("<think>\n\n</think>\n\n12", f"{Q} /no_think"),
    "a wrong reply": chat(f"<think>{W}</think>13") | {"answer": "12"},
    "a stock system prompt": {
        "messages": [system("Reason step by step, and use \\boxed{}."), user(Q), assistant("12")]
    },
    "requests around the question": {
        "prompt": [user(f'Solve it step by step. The last line must be "Answer: $Answer".\n\n{Q}\n\nUse \\boxed{{}}.')],
        "reward_model": {"style": "rule", "ground_truth": "12"},
    },
    "labels, dates and notes": {
        "id": "a-1",
        "question": Q,
        "answer": "12",
        "context": "kitchen",
        "day": "2021-03-04",
        "notes": "Checked twice by the night shift.",
        "tags": ["sums", "jugs"],
        "meta": {"shift": "late"},
    },
}
OTHERS = {
    "a passage": ({"question": "When?", "passage": PASSAGE, "answer": "June"}, f"{PASSAGE}\n\nWhen?", "June"),
    "a short passage": ({"question": "When?", "passage": "In June", "answer": "June"}, "In June\n\nWhen?", "June"),
    "an instruction and its input": ({"instruction": "Add.", "input": "4, 9", "output": "13"}, "Add.\n4, 9", "13"),
    "a stem": (
        {"question": {"stem": Q, "choices": [{"label": a, "text": b} for a, b in ("17", "29")]}, "answerKey": "2"},
        f"{Q}\nA. 7\nB. 9",
        "B",
    ),
    "digits as labels": (
        {"question": Q, "choices": {"text": ["7", "12", "9"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        LETTERED,
        "B",
    ),
    "a correct letter": ({"question": Q, "options": ["A)7", "B)12", "C)9"], "correct": "B"}, LETTERED, "B"),
    "options in one text": ({"Problem": Q, "options": "a ) 7 , b ) 12 , c ) 9", "correct": "b"}, LETTERED, "B"),
    "a box without braces": ({"problem": Q, "solution": "Multiply to get $x=\\boxed 12$."}, Q, "12"),
    "fbox": ({"problem": Q, "solution": "Multiply to get $\\fbox{12}$."}, Q, "12"),
    "a reason after the answer": ({"problem": Q, "solution": "The answer is 12, since 3*4=12."}, Q, "12"),
    "a noun after the answer": ({"problem": Q, "solution": "Count them. The answer is 3 jugs."}, Q, "3"),
    "Chinese": ({"question": "三壶水有几升？", "solution": "三乘四得十二，所以答案是12。"}, "三壶水有几升？", "12"),
    "German": ({"question": Q, "solution": "Drei mal vier ist zwölf.\nAntwort: 12"}, Q, "12"),
    "a task that is done in steps": ({"question": "Let f = 2x. Derive f step by step.", "answer": "2"}, None, "2"),
    "a list of the question's words": (
        {"input": "Sort: so is the was it he a", "target": "a he is it so the was"},
        "Sort: so is the was it he a",
        "a he is it so the was",
    ),
    "a long formula": ({"question": Q, "answer": " + ".join("abcdefgh")}, Q, " + ".join("abcdefgh")),
    "a title": ({"question": Q, "answer": "The Mill Is Shut"}, Q, "The Mill Is Shut"),
}
UNREAD = {
    "support": ({"support": PASSAGE}, "question: [support, question]"),
    "hint": ({"hint": "Think of 3 * 4"}, "question: [hint, question]"),
    "premise": ({"premise": "Jugs leak"}, "question: [premise, question]"),
    "nums": ({"nums": [3, 4]}, "question: [nums, question]"),
    "facts": ({"facts": [PASSAGE]}, "question: [facts, question]"),
    "table": ({"table": {"rows": [["jug", "4"]]}}, "question: [table, question]"),
    "metadata": ({"metadata": {"scene": PASSAGE}}, "question: [metadata, question]"),
    "endings": ({"endings": ["7", "9"]}, "options: [endings]"),
    "picks": ({"picks": ["7", "12"]}, "options: [picks]"),
    "answera, answerb": ({"answerA": "7", "answerB": "9"}, "options: [answera, answerb]"),
    "opa, opb": ({"opa": "7", "opb": "9"}, "options: [opa, opb]"),
    "thinking_trajectories": ({"thinking_trajectories": [W]}, "thought: [thinking_trajectories]"),
    "photo": ({"photo": "shelf_17"}, "image: [photo]"),
}
"""Cells beside a question and its answer that stop a run, by their columns, with the mapping that it suggests."""
PROSE = [
    "They hold 12 litres.",
    "There are twelve litres",
    "The three jugs hold twelve litres",
    f"<think>{W}</think>You can do it! Keep going, and fill **every** jug.",
    "三个壶各装四升，加在一起就装得下十二升水。",
    "<scratchpad>Three times four is twelve, so that is all.</scratchpad>\n12",
]
