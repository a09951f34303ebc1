"""What cells mean, in the forms that benchmarks and other trainers ship."""

import base64
import datetime
import io
import json

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import ingest, picture, save_pictures, write_csv
from ton_pipeline.answers.scoring import Scorer, answer_in_frame
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.files import write_json

TOOLS = ["axe", "rake", "hoe"]
LETTERED = "Which tool?\nA. axe\nB. rake\nC. hoe"


@pytest.fixture(autouse=True)
def images(project):
    save_pictures(project.root, 30, (80, 40))


def read(project, records, warnings=None, **keys):
    """The examples in the file's order, and the reasons of the rejects."""
    write_json(project.root / "t.json", [{"image": f"{n}.png", "n": n} | record for n, record in enumerate(records)])
    examples, rejects = ingest(project, warnings, path="t.json", max_rejected=1, **keys)
    return sorted(examples, key=lambda each: each.columns["n"]), [reject["reason"] for reject in rejects]


def one(project, record, **keys):
    (example,), rejects = read(project, [record], **keys)
    assert rejects == []
    return example


def reason(project, record, **keys):
    sound = {"question": "Q?", "answer": "[0.5, 0.5]" if keys.get("kind") == "point" else "1"}
    (found,) = read(project, [record, sound], **keys)[1]
    return found


def encoded(image):
    image.save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


@pytest.mark.parametrize(
    "options",
    [
        {"options": TOOLS},
        {"choices": ["(A) axe", "(B) rake", "(C) hoe"]},
        {"options": "['axe', 'rake', 'hoe']"},
        {"options": "['axe' 'rake'\n 'hoe']"},
        {"options": "A. axe B. rake C. hoe"},
        {"options": "axe|rake|hoe"},
        {"options": {"A": "axe", "B": "rake", "C": "hoe"}},
        {"choices": {"text": TOOLS, "label": ["A", "B", "C"]}},
        {"A": "axe", "B": "rake", "C": "hoe", "D": None},
        {"Option 1": "axe", "Option 2": "rake", "Option 3": "hoe"},
        {"options": TOOLS, "question": LETTERED},
        {"A": "axe", "B": "rake", "C": "hoe", "D": "nan"},
    ],
)
def test_options_are_lettered_once(project, options):
    example = one(project, {"question": "Which tool?", "answer": "B"} | options)
    assert (example.question, example.answer, example.kind) == (LETTERED, "B", "choice")


@pytest.mark.parametrize(
    ("golds", "letters"),
    [
        (["b", "(C)", "A. axe", "Rake", "<answer>C</answer>", "AC", ["hoe", "axe"]], [*"BCABC", "A, C", "A, C"]),
        ([0, 1, 2], [*"ABC"]),
        (["1", "2", "3"], [*"ABC"]),
        (["B", 0, "hoe", 1], [*"BACB"]),
    ],
)
def test_a_gold_is_a_letter_an_index_or_a_text(project, golds, letters):
    records = [{"question": "Which tool?", "options": TOOLS, "answer": gold} for gold in golds]
    examples, _ = read(project, records, warnings := [])
    assert ([each.answer for each in examples], warnings) == (letters, [])


def test_the_other_rows_say_whether_a_number_is_an_index(project):
    def letters(golds, **keys):
        records = [{"question": "How many?", "options": ["2", "1", "7"], "answer": gold} for gold in golds]
        return "".join(each.answer for each in read(project, records, **keys)[0])

    assert letters(["2", "1", "7"]) == "ABC"
    assert letters(["2", "1", "0"]) == "CBA"
    for unsettled in (["2"], ["7"] * 20 + ["0"]):
        with pytest.raises(TonError, match="option_answers: text"):
            letters(unsettled)
    assert letters(["7"] * 20 + ["0"], option_answers="text") == "C" * 20
    assert letters(["2"], option_answers="index1") == "B"
    assert "none of the 3 options" in reason(project, {"question": "Q?", "options": TOOLS, "answer": "D"})


@pytest.mark.parametrize("golds", [[1, 2, 3] * 10, [1, 2, 3] * 10 + [0], [1, 2, 3, 4] * 8 + [0]])
def test_no_majority_decides_where_an_index_starts(project, golds):
    options = [*TOOLS, "saw"]
    records = [{"image": "0.png", "question": f"Q{n}?", "options": options, "answer": g} for n, g in enumerate(golds)]
    with pytest.raises(TonError, match=r"index from 0.*dataset\.option_answers: index|index from 1.*option_answers"):
        read(project, records)
    examples, rejects = read(project, records, option_answers="index1")
    assert [each.answer for each in examples] == ["ABCD"[gold - 1] for gold in golds if gold]
    assert len(rejects) == golds.count(0)


@pytest.mark.parametrize("own", [{"a": 3, "b": 1}, {"options": "sunroof, tow bar"}])
@pytest.mark.parametrize("gold", ["1", "x, y", "F"])
def test_columns_that_only_look_like_options_stay_the_users(project, own, gold):
    example = one(project, {"question": "Q?", "answer": gold} | own)
    assert (example.question, example.answer, example.columns) == ("Q?", gold, own | {"n": 0})


def test_kinds_mix_with_no_key_but_the_path(project):
    golds = {"12": "number", "3/4": "number", "5 cm": "number", "007": "text", "blue": "text", "[0.2, 0.4]": "point"}
    records = [{"question": "<image1>\nWhat?", "options": [], "answer": gold} for gold in golds]
    records += [{"question": LETTERED, "answer": "C"}, {"question": "Which?", "options": TOOLS, "answer": "hoe"}]
    records += [{"question": "Which? (A) up (B) down", "answer": "(B)"}, {"question": "Tap it.", "answer": [8, 4]}]
    examples, _ = read(project, records)
    assert [each.kind for each in examples] == [*golds.values(), "choice", "choice", "choice", "point"]
    assert examples[0].question == "What?"
    assert read(project, records[:1], kind="text")[0][0].kind == "text"


def test_numbered_markers_become_words_inside_a_sentence(project):
    assert one(project, {"question": "What is in <image 1>?", "answer": "a"}).question == "What is in the image?"
    record = {"image_1": "0.png", "image_2": "1.png", "image_3": None, "question": "Is <image 2> darker? <image 1>"}
    write_json(project.root / "two.json", [record | {"options": ["<image 1>", "<image 2>"], "answer": "B"}])
    (example,), _ = ingest(project, path="two.json")
    assert (len(example.images), example.question) == (2, "Is image 2 darker?\nA. image 1\nB. image 2")


@pytest.mark.parametrize(
    "gold",
    [
        {"answer": ["lorry", "truck", "truck"]},
        {"answers": {"text": ["truck", "lorry"]}},
        {"Answer 1": "truck", "Answer 2": "lorry"},
        {"answers": "['lorry', 'truck', 'truck']"},
        {"answers": [{"answer": name, "answer_id": 1} for name in ("truck", "lorry")]},
    ],
)
def test_any_accepted_answer_scores_and_the_commonest_is_taught(project, gold):
    example = one(project, {"question": "What is it?"} | gold)
    replies = ["Truck", "lorry", "van", "truck or lorry", example.answer]
    assert [Scorer(project).match(example.kind, r, example.answer).correct for r in replies] == [1, 1, 0, 0, 0]
    assert answer_in_frame(example.kind, example.answer, (1, 1)) == "truck"


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("Half of 3 is $\\boxed{\\frac{3}{2}}$.", "\\frac{3}{2}"),
        ("She has 4 * 2 = <<4*2=8>>8 eggs.\n#### 8", "8"),
        ("Count the rows first.\n\n**Final Answer**\n5", "5"),
        ("Two rows of six make twelve. The answer is 12.", "12"),
    ],
)
def test_a_worked_solution_gives_the_answer_and_the_thought(project, solution, answer):
    example = one(project, {"problem": "How many?", "solution": solution})
    assert (example.answer, example.kind) == (answer, "number")
    assert example.thought.startswith(solution[:12]) and "<<" not in example.thought


def test_a_list_of_numbers_is_several_answers_unless_coordinates_are_asked_for(project):
    assert one(project, {"question": "How many?", "answer": [4, 3, 3]}).answer == '["3", "4"]'
    assert one(project, {"question": "Its coordinates?", "answer": [4, 3]}).answer == "[4, 3]"


@pytest.mark.parametrize(
    "reply", ["<think>Two.</think> So \\boxed{2}", "<think>Two.</think><answer>It is \\boxed{2}</answer>"]
)
def test_a_reply_with_a_think_block(project, reply):
    example = one(project, {"messages": json.dumps(talk("Q?", reply))})
    assert (example.thought, example.answer) == ("Two.", "2")


def test_prose_error_values_and_ditto_marks_are_never_examples(project):
    assert "prose" in reason(project, {"question": "Q?", "answer": "The two sides add up to 9"}, kind="number")
    assert "several different" in reason(project, {"question": "Q?", "answer": "So \\boxed{1} or \\boxed{2}."})
    assert "#DIV/0!" in reason(project, {"question": "Q?", "answer": "#DIV/0!"})
    assert "ditto" in reason(project, {"question": '"', "answer": "1"})


@pytest.mark.parametrize(
    ("gold", "keys"),
    [
        ({"answer": [20, 10, 40, 30]}, {"kind": "point"}),
        ({"bbox": "[20, 10, 20, 20]"}, {"box": "xywh"}),
        ({"answer": [250, 250, 500, 750]}, {"coordinates": "thousandths"}),
        ({"xmin": 20, "ymin": 10, "xmax": 40, "ymax": 30}, {}),
        ({"l": 0.25, "t": 0.25, "w": 0.25, "h": 0.5}, {"columns": {"answer": ["l", "t", "w", "h"]}}),
    ],
)
def test_boxes_in_other_units_and_in_four_columns(project, gold, keys):
    example = one(project, {"question": "Where?"} | gold, max_pixels=4096, **keys)
    assert (json.loads(example.answer), example.kind) == ([0.25, 0.25, 0.5, 0.75], "point")


def test_a_box_in_the_wrong_form_names_its_key(project):
    assert "dataset.coordinates" in reason(project, {"question": "Q?", "answer": [250, 250, 500, 750]}, kind="point")
    assert "dataset.box" in reason(project, {"question": "Q?", "answer": [30, 20, 10, 10]}, kind="point")


def talk(*texts, roles=("user", "assistant")):
    return [{"role": roles[n % len(roles)], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("record", "question", "answer"),
    [
        ({"messages": talk("Q?"), "solution": "<answer>5</answer>"}, "Q?", "5"),
        ({"messages": talk("Q?", "I count five cups."), "solution": "5"}, "Q?", "5"),
        ({"messages": talk("Q?", "5"), "solution": "There are two cups here and three cups over there."}, "Q?", "5"),
        ({"messages": talk("Red is 5.", roles=["system"]) + talk("<image>Q?", "5")}, "Q?", "5"),
        ({"messages": talk("You are a helpful assistant.", roles=["system"]) + talk("Q?", "5")}, "Q?", "5"),
        (
            {"messages": talk("Q? Output the thinking process in <think> </think>.\nA. up\nB. down", "B")},
            "Q?\nA. up\nB. down",
            "B",
        ),
    ],
)
def test_conversations(project, record, question, answer):
    example = one(project, record)
    assert (example.question, example.answer) == (question, answer)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": talk("<image>Colour?", "tan", "Legs?", "4")},
        {"texts": [{"user": "Colour?", "assistant": "tan"}, {"user": "Legs?", "assistant": "4"}]},
        {"questions": ["Colour?", "Legs?"], "answers": ["tan", "4"]},
    ],
)
def test_several_pairs_on_one_image(project, record):
    examples, _ = read(project, [record])
    assert sorted((e.question, e.answer, e.kind) for e in examples) == [
        ("Colour?", "tan", "text"),
        ("Legs?", "4", "number"),
    ]
    assert len({(each.images, each.split) for each in examples}) == 1


def test_images_inside_messages_and_in_base64(project):
    wanted, data = one(project, {"question": "Q?", "answer": "a"}).images, encoded(picture(0, (80, 40)))
    parts = [
        {"type": "image", "image": "0.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    ]
    records = [{"messages": talk([part, {"type": "text", "text": "Q?"}], "a")} for part in parts]
    for record in [*records, {"image": data, "question": "Q?", "answer": "a"}]:
        write_json(project.root / "inline.json", [record])
        assert [each.images for each in ingest(project, path="inline.json")[0]] == [wanted]


def test_class_numbers_get_their_names(project):
    features = datasets.Features({"image": datasets.Value("string"), "label": datasets.ClassLabel(names=TOOLS)})
    rows = [{"image": f"{n}.png", "label": n} for n in range(3)]
    datasets.Dataset.from_list(rows, features).to_parquet(project.root / "t.parquet")
    write_csv(project.root / "t.csv", [("image", "label"), *(row.values() for row in rows)])
    for keys in ({"path": "t.parquet"}, {"path": "t.csv", "label_names": TOOLS}):
        examples, _ = ingest(project, question="Which?", offer_labels=True, **keys)
        assert sorted((e.answer, e.question) for e in examples) == [
            (name, "Which?\nChoose one of: axe; hoe; rake") for name in sorted(TOOLS)
        ]


def test_a_floats_noise_is_no_part_of_the_answer(project):
    golds = {0.3: np.float32, 1234.56: np.float32, 0.1 + 0.2: float, 3.14159265358: float}
    table = {"image": ["0.png"] * 4, "question": [*"abcd"], "answer": [float(cast(v)) for v, cast in golds.items()]}
    pq.write_table(pa.table(table), project.root / "t.parquet")
    examples = sorted(ingest(project, path="t.parquet")[0], key=lambda each: each.question)
    assert [each.answer for each in examples] == ["0.3", "1234.56", "0.3", "3.14159265358"]


def test_a_spreadsheets_times_are_as_it_shows_them(project):
    shown = {"9:05": "h:mm", "09:05:00": "hh:mm:ss", "9:05 AM": "h:mm AM/PM"}
    book = openpyxl.Workbook()
    book.active.append(["image", "question", "answer"])
    for number, (text, form) in enumerate(shown.items(), 2):
        book.active.append(["0.png", text, datetime.time(9, 5)])
        book.active.cell(number, 3).number_format = form
    book.save(project.root / "t.xlsx")
    assert {each.question: each.answer for each in ingest(project, path="t.xlsx")[0]} == {text: text for text in shown}


def test_a_point_stands_between_thousands_only_where_it_can(project):
    golds = {"0.375": "0.375", "1.375": "1375", "1234.567": "1234.567", "7,25": "7.25", "a,b": "a,b"}
    examples, _ = read(project, [{"question": "Q?", "answer": gold} for gold in golds], decimal=",")
    assert [each.answer for each in examples] == list(golds.values())
    with pytest.raises(TonError, match=r"dataset\.decimal"):
        read(project, [{"question": "Q?", "answer": gold} for gold in ("7,25", "1,5")])
    listed, _ = read(project, [{"question": "Q?", "answer": gold} for gold in ("7,25", "1.5")])
    assert [(each.answer, each.kind) for each in listed] == [("7,25", "text"), ("1.5", "number")]


@pytest.mark.parametrize("order", [1, -1])
def test_a_symbol_tells_columns_apart(project, order):
    cells = {"image": "0.png", "Question": "Q?", "Answer": "6", "Question #": "17", "Answer %": "90"}
    write_csv(project.root / "t.csv", [list(cells)[::order], list(cells.values())[::order]])
    (example,), _ = ingest(project, path="t.csv")
    assert (example.question, example.answer, example.columns) == (
        "Q?",
        "6",
        {"question_number": 17, "answer_percent": 90},
    )
    assert ingest(project, path="t.csv", columns={"answer": "Answer %"})[0][0].answer == "90"


def test_a_stray_quote_swallows_no_row(project):
    rows = [("0.png", "First word?", '"Go'), ("1.png", "Sign?", '"No" entry'), ("2.png", "Width?", '8"')]
    (project.root / "t.tsv").write_text(
        "".join("\t".join(row) + "\n" for row in [("image", "question", "answer"), *rows])
    )
    assert sorted((e.question, e.answer) for e in ingest(project, path="t.tsv")[0]) == [row[1:] for row in rows]
    (project.root / "t.csv").write_text('image,question,answer\n0.png,Q?,1\n1.png,",2\n2.png,R?,3\n3.png,",4\n')
    with pytest.raises(TonError, match="line 3: a quote opens"):
        ingest(project, path="t.csv")


def test_a_misspelt_split_brings_a_warning(project):
    splits = ["train", "tarin", "test_hard", "night"]
    read(project, [{"question": "Q?", "answer": "a", "split": split} for split in splits], warnings := [])
    assert warnings == ["The split `tarin` is held out as a split of its own. Did you mean `train`?"]
