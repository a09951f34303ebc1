"""Replies as thinking models write them. The inputs and their labels are model-written."""

import json

import pytest

from tests.helpers import ton
from ton_pipeline.answers.rewards import Reward
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example
from ton_pipeline.project import Project

THOUGHT = "<think>\nPerhaps \\boxed{1}. No, the answer is 2.\n</think>\n\n"
EGGS = "A crate holds 6 trays of 9 eggs. How many eggs are in it?"
METAL = "Which metal is liquid at room temperature?\nA. iron\nB. tin\nC. mercury\nD. zinc"
CITY = "What is the capital of Peru?"
ALLOWED = "May visitors feed the geese?"

RIGHT = {
    ("number", EGGS, "54"): [
        "54",
        "_54_",
        "`54`",
        "54 eggs",
        "That is 60 minus 6, which is 54.",
        "There are 54, which is 60 minus 6.",
        "A tray has 9 and there are 6 so she has 6*9 = 54 eggs",
        "The number of eggs that are not broken is 54.",
        "The hen did not lay 54 of them.",
        "54\n\nEach of the 6 trays holds 9.",
        "There are **54 eggs** in the crate.",
        "There are fifty-four eggs.",
        "The crate, with its 6 trays of 9, holds 54 eggs.",
        "With 6 trays and 9 eggs per tray, that makes 6 × 9 = 54 eggs in total.",
        "The crate holds 54 eggs (6 trays × 9 eggs).",
        "There are **54** eggs.\n\n- Trays: 6\n- Eggs in each: 9",
        "1. Trays: 6\n2. Eggs a tray: 9\n3. Total: 6 * 9 = **54**",
        "So the crate holds 54 eggs.\n\nLet me know if you have any other questions! 😊",
        "That gives 54 eggs.\n\nCheck: 54 / 9 = 6 ✓",
        "Multiply:\n\n$$\n6 \\times 9 = 54\n$$",
        "Multiply:\n\\[\n6 \\times 9 = 54 \\text{ eggs}\n\\]\nThus, the crate contains \\( 54 \\) eggs.",
        "### Step 1: Count the trays\nThere are 6.\n\n### Final Answer\n\n$$\n\\boxed{54}\n$$",
        "#### Step 1\n6 trays\n#### Step 2\n6 x 9 = 54",
        "**Final Answer**  \nThe crate holds **54** eggs.",
        "✅ **Answer:** 54 eggs in 6 trays",
        "Final Answer: The final answer is $54$. I hope it is correct.",
        "The answer is 54, not 15.",
        "The answer is not 15 but 54.",
        "The answer is 54 since 6 × 9 = 54. Adding would give 15.",
        "The answer to your question is 54.",
        "6 * 9 = <<6*9=54>>54\n#### 54",
        "\\boxed {54}",
        "$\\framebox{54}$",
        "so $n = \\boxed 54$.",
        "\\boxed{54\\ \\text{eggs}}",
        "\\boxed{\\textbf{54}}",
        "\\boxed{n = 54}",
        "One tray has \\boxed{9}, so the crate has \\boxed{54}.",
        "I get \\boxed{45}. Wait, I misread the question: \\boxed{54}.",
        "\\boxed{45}\n\nOops, that's wrong. It should be 54.",
        "The answer is 45. Actually, the answer is 54.",
        "\\boxed{54}\n\nWait, let me verify: 54 / 9 = 6. Yes.",
        "\\boxed{54}\n\nA common mistake is to add, which gives 15.",
        "It is \\boxed{54}, not \\boxed{15}.",
        "The answer is $\\boxed{54}$.\n\n**Final Answer**\n\\boxed{54}",
        "I will put it in \\boxed{}: \\boxed{54}",
        "Respuesta: 54 huevos",
        "La réponse est 54.",
        "Ответ: 54",
        "所以一共有54个鸡蛋。",
        "答案：54",
        '```json\n{\n  "reasoning": "6 times 9",\n  "answer": 54\n}\n```',
        "<answer>There are 54 eggs.</answer>",
    ],
    ("number", "What does she pay for 3 hats?", "1250.5"): [
        "She pays **$1,250.50** for the 3 hats.",
        "Each costs about $417, and she pays $1,250.50 in total.",
        "Therefore, the total cost is \\$1{,}250.50.",
        "Answer: USD 1250.50",
    ],
    ("number", "What share is left?", "3/8"): [
        "The share that is left is $\\dfrac{3}{8}$.",
        "That leaves 3/8 of the cake.",
        "The answer is 3/8, or 37.5%.",
        "\\boxed{\\frac38} or 0.375",
    ],
    ("number", "How long is the trip?", "2"): ["The trip takes 2 hours, or 120 minutes."],
    ("number", "What is the low?", "-7"): ["The low was -7 °C.", "It fell to **−7** degrees."],
    ("text", "Solve it.", "-1, 4"): [
        "The solutions are $\\boxed{4}$ and $\\boxed{-1}$.",
        "$x = \\boxed{-1}$ or $x = \\boxed{4}$",
        "\\boxed{x = -1, x = 4}",
        "\\[ \\boxed{-1} \\]\n\\[ \\boxed{4} \\]",
    ],
    ("text", "Expand it.", "x^2-4"): ["The product is $x^2 - 4$.", "Answer: (x - 2)(x + 2)", "**x² − 4**"],
    ("choice", METAL, "C"): [
        "(C)",
        "C) mercury",
        "Mercury.",
        "**C. mercury**\n\nIt melts at -39 °C.",
        "C\n\nIron and zinc melt only when they are very hot.",
        "The metal that is liquid is mercury.",
        "Mercury is the only one, so I choose option C.",
        "The correct answer is **(C) mercury**.",
        "The best choice is C, as the others are solid.",
        "A is wrong, and so is B.\n\nTherefore, the answer is (C).",
        "A. iron: solid\nB. tin: solid\nC. mercury: liquid\nD. zinc: solid\n\nSo it is **C**.",
        "Option C is correct because option A is a solid.",
        "The answer is C. A thermometer shows it.",
        "It's C, not A.",
        "\\boxed{\\text{C}}",
        "Réponse : C",
        "故选C。",
        '{"Answer": "C"}',
    ],
    ("text", CITY, "Lima"): [
        "The capital of Peru is Lima.",
        "Lima is the capital of Peru.",
        "The capital of **Peru** is **Lima**, which lies on the coast.",
        "The capital of Peru is **Lima**. It was founded in 1535, and is the largest city.",
        "Answer: Lima (on the coast)",
        'It is called "Lima".',
    ],
    ("text", ALLOWED, "No"): [
        "No, visitors may not feed them.",
        "**No.** The sign forbids it.\n\nBread harms geese.",
        "The sign forbids it, so the answer is no.",
        "The sign forbids it.\n\n**Answer: No**",
        "False",
    ],
    ("text", "When did it open?", "2 June 1953"): ["It opened on June 2nd, 1953.", "Answer: 1953-06-02"],
    ("text", "When does it leave?", "4:15 P.M."): ["The bus leaves at 4:15 pm.", "\\boxed{16:15}"],
    ("text", "Sort: pear fig kiwi", "fig kiwi pear"): ["The sorted list is:\n\n**fig, kiwi, pear**"],
    ("text", "Close: ( [ <", "> ] )"): ["The answer is `>])`"],
}
WRONG = {
    ("number", EGGS, "54"): [
        "",
        "540",
        "5.4",
        "-54",
        "54 dozen",
        "54 thousand eggs",
        "There are not 54 eggs.",
        "There are more than 54 eggs.",
        "54 or more",
        "54 is wrong.",
        "Between 50 and 54.",
        "53 or 54",
        "53, 54, 55",
        "53\n54",
        "It is **54** or **45**.",
        "It could be 45, but it might be 54.",
        "The answer is 54. Or maybe 45.",
        "The answer is 54 because 6 × 9, or else 45.",
        "Answer: 45\nAnswer: 54",
        "\\boxed{45} \\boxed{54}",
        "\\boxed{54} or 45",
        "Either 45 or \\boxed{54}.",
        "It could be \\boxed{45}. It could also be \\boxed{54}.",
        "The total is \\boxed{45}, or perhaps the total is \\boxed{54}.",
        "<answer>45</answer>\n<answer>54</answer>",
        "6 × 9 = 54, and 4 are broken, so there are 50 eggs.",
        "There are 54 slots. The crate holds **50** eggs.",
        "I first got \\boxed{54}. That was a mistake, and it is \\boxed{45}.",
        "\\boxed{54}\n\nSorry, it is actually 45.",
        "54 - 4 = 50",
        "\\boxed{54x}",
        "\\boxed{54",
    ],
    ("text", "Solve it.", "-1, 4"): ["\\boxed{4}", "\\boxed{-1}, \\boxed{4} and \\boxed{5}"],
    ("text", "Put them in ascending order.", "1, 2, 5"): ["5, 2, 1"],
    ("choice", METAL, "C"): [
        "A or C",
        "C. tin",
        "Both B and C.",
        "It is not C.",
        "C is wrong, so the answer is B.",
        "Either mercury or tin.",
        "The answer is C, or possibly tin.",
        "A. iron\nB. tin\nC. mercury",
        "\\boxed{C} or D",
        "Mercury is a liquid, but I pick D.",
    ],
    ("text", CITY, "Lima"): [
        "Lima or Cusco",
        "It is not Lima.",
        "Lima is not the capital of Peru.",
        "The capital is Cusco, which is far from Lima.",
        "Lima is large, but the capital is Cusco.",
        "**Lima** and **Cusco**",
        "Cusco, Lima, Quito",
    ],
    ("text", ALLOWED, "No"): ["Yes, there is no rule against it.", "Yes and no.", "No one knows.", "No, or yes."],
    ("text", "When did it open?", "2 June 1953"): ["6 February 1953", "June 1953", "02/06/1953"],
    ("text", "When does it leave?", "4:15 P.M."): ["4:15 A.M.", "4:15"],
}


def misgraded(cases, want):
    scorers = [Scorer(Project(None), native=native) for native in (True, False)]
    return [
        (reply, completion.answer)
        for (kind, question, gold), replies in cases.items()
        for reply in replies
        for completion, match in {scorer.score(kind, THOUGHT + reply, gold, question=question) for scorer in scorers}
        if match.correct != want
    ]


def test_a_right_reply_is_right_however_it_is_put():
    assert misgraded(RIGHT, True) == []


def test_a_wrong_reply_and_a_hedge_earn_nothing():
    assert misgraded(WRONG, False) == []


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("It may be 45.\n</think>\n54", True),
        ("[THINK]45?[/THINK]54", True),
        ("<|begin_of_thought|>45<|end_of_thought|><|begin_of_solution|>54<|end_of_solution|>", True),
        ("<think>\\boxed{54}</think>45", False),
        ("<think>It is \\boxed{54}. Let me check. It is", False),
    ],
)
def test_the_thought_never_counts(text, correct):
    assert Scorer(Project(None), native=True).score("number", text, "54")[1].correct == correct


@pytest.mark.parametrize("piece", ["\\boxed{", "<answer>", "answer: ", "**a ", "$1 ", "1 ", "(", "{\n", "not ", "\\["])
@pytest.mark.parametrize("kind", ["number", "choice", "text"])
def test_an_endless_repetition_is_read_and_is_wrong(kind, piece):
    assert not Scorer(Project(None), native=True).score(kind, THOUGHT + piece * 100_000, "7")[1].correct


def test_the_command_and_the_reward_grade_as_the_evaluation_does(project):
    key = ("number", EGGS, "54")
    replies = {THOUGHT + reply: reply in RIGHT[key] for reply in RIGHT[key] + WRONG[key] if "<answer>" not in reply}
    lines = [json.dumps({"completion": reply, "answer": "54", "question": EGGS}) for reply in replies]
    (project.root / "replies.jsonl").write_text("\n".join(lines))
    printed = list(map(json.loads, ton(project, "score", "replies.jsonl", "--kind", "number").stdout.splitlines()))
    assert [line["correct"] for line in printed] == list(replies.values())
    assert printed[0]["format_ok"]

    reward, example = Reward(Scorer(project, native=True)), Example("e", "train", (), EGGS, "54", "number")
    assert {reply: reward(example, reply, (1, 1))["correct"] for reply in replies} == replies


def test_the_command_takes_the_order_of_day_and_month_from_its_file(project):
    pairs = [("25/12/2020", "25/12/2020"), ("3 April 2021", "03/04/2021"), ("March 4, 2021", "03/04/2021")]
    (project.root / "dates.jsonl").write_text("\n".join(json.dumps({"completion": c, "answer": a}) for c, a in pairs))
    printed = ton(project, "score", "dates.jsonl", "--kind", "text").stdout.splitlines()
    assert [json.loads(line)["correct"] for line in printed] == [True, True, False]
