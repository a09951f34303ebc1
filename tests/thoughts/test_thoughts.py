import pytest

from tests.helpers import (
    artifact,
    example,
    model_source,
    plan,
    run,
    save_pictures,
    sql,
    tiny_experiment,
    write_csv,
    write_experiment,
)
from tests.tiny_models import SAYS
from ton_pipeline import machine
from ton_pipeline.answers.prompts import reverse_thinking_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.errors import TonError
from ton_pipeline.packed.sequences import Generation
from ton_pipeline.thoughts import writing
from ton_pipeline.thoughts.settings import Thoughts

STAGES = ("dataset", "thoughts")


class Teacher:
    """Gives the replies in turn. One that ends in … is cut off."""

    def __init__(self, prompter, *replies):
        self.prompter, self.replies, self.seeds = prompter, iter(replies), []

    def generate(self, requests, max_tokens, temperature):
        self.seeds += [request.seed for request in requests]
        texts = [next(self.replies) for _ in requests]
        return [Generation(self.prompter.encode(text.rstrip("…")), text.endswith("…")) for text in texts]


@pytest.fixture
def think(project, tiny):
    prompter, each = model_source(project, tiny("qwen2_5_vl")).prompter, example(project.root, 0, answer="6")

    def ask(*replies, scorer=None):
        teacher, task = Teacher(prompter, *replies), (each, prompter.prompt(each, reverse_thinking_prompt))
        return writing.reverse_think(
            teacher, prompter, [task], Thoughts(attempts=len(replies) // (2 if scorer else 1)), scorer
        )[0], teacher

    return ask


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("2 red and 4 blue make 6", None),
        ("The sides are given as 2 and 3, so the area is 6.", None),
        ("I see <|image_pad|> here", "holds a tag"),
        ("Six.</think><answer>6</answer>", "holds a tag"),
        ("First count the…", "truncated"),
        (" \n", "empty"),
        ("The provided answer is 6, so I will justify it", "leaks that the answer was given"),
        ("As the hint says, there are 6.", "leaks that the answer was given"),
        ("The answer is 6.", "is only an answer"),
        ("5\nThe answer is: five.", "is only an answer"),
        ("2 * 3 + 10 - 10 = 6, so 6", None),
    ],
)
def test_the_filter(think, reply, fault):
    assert think(reply)[0]["fault"] == fault


def test_a_thought_that_leads_elsewhere_is_tried_again(project, think):
    result, _ = think("2 red and 3 blue make 5", "5", "2 red and 4 blue make 6", "6.", scorer=Scorer(project))
    assert (result["thought"], result["fault"]) == ("2 red and 4 blue make 6", None)
    assert (
        think(*["2 red and 3 blue make 5", "5"] * 4, scorer=Scorer(project))[0]["fault"]
        == "does not lead to the answer"
    )


def test_verifying_rejects_in_the_stage(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("talking"), thoughts={"verify": True, "attempts": 1}))
    rows = [(f"{i}.png", "How many?", 3, "train" if i else "test") for i in range(4)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split"), *rows])
    with pytest.raises(TonError, match="does not lead to the answer"):
        run(project, stages=STAGES)


def test_a_bad_thought_is_tried_again_with_another_seed(think):
    result, teacher = think("First count the…", "Three and three.", "unused")
    assert (result["thought"], result["fault"]) == ("Three and three.", None)
    assert len(set(teacher.seeds)) == len(teacher.seeds) == 2


def write_rows(project, count, long=None):
    rows = [(f"{i}.png", "Which? " * 9000 if i == long else f"How many {i}?", 3, "", "train") for i in range(count)]
    rows = [(image, question[:19_000], *rest) for image, question, *rest in rows]
    own = [("10.png", "How many?", 2, "My own.", "train"), ("11.png", "Secret?", 2, "", "test")]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "thought", "split"), *rows, *own])


@pytest.fixture
def asked(project, tiny, monkeypatch):
    """The questions that reach the teacher."""
    write_experiment(project, tiny_experiment(project, tiny("talking"), thoughts={"temperature": 0, "max_tokens": 30}))
    questions, real = [], writing.reverse_think

    def spy(engine, prompter, tasks, *rest):
        questions.extend(each.question for each, _ in tasks)
        return real(engine, prompter, tasks, *rest)

    monkeypatch.setattr(writing, "reverse_think", spy)
    return questions


def test_unverified_thoughts_get_the_experiments_scorer_too(project, tiny, monkeypatch):
    """It picks among the samples of a model that already thinks."""
    experiment = tiny_experiment(project, tiny("talking"), thoughts={"max_tokens": 30}, scoring={"tolerance": 0.3})
    write_experiment(project, experiment)
    write_rows(project, 1)
    tolerances, real = [], writing.Scorer
    monkeypatch.setattr(writing, "Scorer", lambda _, tolerance, native: tolerances.append(tolerance) or real(project))
    run(project, stages=STAGES)
    assert tolerances == [0.3]


def test_the_teacher_sees_only_training_rows_without_a_thought_and_each_only_once(project, asked):
    write_rows(project, 3)
    run(project, stages=STAGES)
    assert sorted(asked) == ["How many 0?", "How many 1?", "How many 2?"]
    found = sql(project, "select origin, thought, count(*) from thoughts group by all order by 1")
    assert found == [("reverse", SAYS, 3), ("source", "My own.", 1)]
    write_rows(project, 4)
    run(project, stages=STAGES)
    assert asked[3:] == ["How many 3?"]
    assert artifact(project, "thoughts").metrics["thoughts"] == 5


def test_too_many_rejects_fail_the_stage_with_their_causes(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("talking"), thoughts={"max_tokens": 3}))
    write_rows(project, 3)
    with pytest.raises(TonError, match=r"3 of 4 examples got no usable thought \(truncated: 3\)"):
        run(project, stages=STAGES)


def test_a_cuda_machine_without_vllm_is_told_so(project, monkeypatch):
    monkeypatch.setattr(machine, "gpu_capabilities", lambda: (9.0,))
    monkeypatch.setattr(machine, "has", lambda package: False)
    assert any("uv run --extra vllm" in warning for warning in preflight(project, plan(project).all_nodes()))


@pytest.mark.parametrize("edit", [{"max_pixels": 4096}, {"kind": "text"}])
def test_no_shard_is_reused_for_other_pixels_or_another_prompt(project, tiny, edit):
    """The examples keep their ids under both edits."""
    experiment = tiny_experiment(
        project,
        tiny("talking"),
        thoughts={"temperature": 0, "max_tokens": 30, "verify": "kind" in edit, "max_rejected": 1},
        corpus={"adaptive": True, "samples": 1},
    )
    save_pictures(project.root / "data", 12, (96, 96))
    write_rows(project, 2)
    shards = []
    for dataset in (experiment["dataset"], experiment["dataset"] | edit):
        write_experiment(project, experiment | {"dataset": dataset})
        run(project, stages=[*STAGES, "pass_rates"])
        shards.append([len(list(project.cache.glob(f"{name}/*/*.json"))) for name in ("thoughts", "pass_rates")])
    assert shards == [[1, 1], [2, 2]]
