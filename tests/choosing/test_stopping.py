"""A model that was taught to overthink learns to stop, from prompts alone."""

import json
import random
import shutil
import subprocess

import pytest
import torch
import transformers
import yaml

from tests.choosing import overthinker
from tests.helpers import artifact, made_once, model_source, nodes, not_fresh, plan, run, sql, write_experiment
from tests.serving.exports import NEEDS_VLLM, VLLM, VLLM_ON_A_CPU, bare_asker, in_process, in_vllm
from ton_pipeline.choosing import stop_editor
from ton_pipeline.choosing.settling import stray_tag_rate
from ton_pipeline.choosing.thought import Thought
from ton_pipeline.cli.export import export_arm
from ton_pipeline.engines.completions import predict
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.engines.vllm_offline import vllm_environment
from ton_pipeline.example import Example
from ton_pipeline.project import Project, recipes
from ton_pipeline.results.publishing import publish
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.serving.export import export
from ton_pipeline.stages.baseline import with_pinned_baseline

PAIRS = """
    select left(question[6:], 1) as level, ours.completion, theirs.completion, ours.stopped, ours.skipped
    from predictions ours join predictions theirs using (example_id) join examples using (example_id)
    where ours.arm = 'stopping' and theirs.arm = 'original' order by example_id
"""
IN_VLLM = """
import json, sys
import vllm
folder, questions = json.loads(sys.argv[1])
llm = vllm.LLM(folder, dtype="float32", enforce_eager=True, max_model_len=256, gpu_memory_utilization=0.3)
sampling = llm.get_default_sampling_params()
sampling.max_tokens = 112
outputs = llm.chat([[{"role": "user", "content": question}] for question in questions], sampling)
print(json.dumps([output.outputs[0].text for output in outputs]))
"""


def write_prompts(project, counts):
    """Only test rows have golds."""
    rng, rows = random.Random(1), {}
    for split, count in counts.items():
        for number in range(count):
            level, digit = "abcw"[number % 4], rng.randint(1, 4)
            gold = str(digit) if split == "test" and level != "w" else None
            text = overthinker.question(level, digit, rng)
            rows[text] = {"question": text, "answer": gold, "split": split}
    (project.root / "data").mkdir(parents=True, exist_ok=True)
    (project.root / "data/prompts.jsonl").write_text("\n".join(map(json.dumps, rows.values())))


def the_recipe(project, model, counts):
    write_prompts(project, counts)
    experiment = yaml.safe_load(recipes()["thinking-model"].read_text()) | {"model": str(model), "precision": "float32"}
    experiment["evaluate"] |= {"max_tokens": 112, "timed": 2}
    write_experiment(project, experiment)
    with_pinned_baseline(plan(project), "exp")
    return experiment


@pytest.fixture(scope="session")
def learned(shared, overthinking):
    def fill(root):
        the_recipe(project := Project(root), overthinking, {"train": 96, "test": 24})
        run(project)

    return Project(made_once(shared / "learned-to-stop", fill))


@pytest.fixture
def copy(learned, project):
    """The settings of that project, copied to `project`."""
    shutil.copytree(learned.root, project.root, dirs_exist_ok=True)
    return yaml.safe_load((project.root / "experiments/exp.yaml").read_text())


def assert_it_stops(project):
    stats = {arm: rest for arm, *rest in sql(project, "select arm, accuracy, mean_tokens from skip_stats")}
    assert stats["stopping"][0] == stats["original"][0] == 1
    assert stats["stopping"][1] < 0.7 * stats["original"][1]


def test_it_stops_where_its_answer_has_settled_and_changes_nothing_else(learned):
    assert_it_stops(learned)
    rows = sql(learned, PAIRS)
    assert len({original for level, _, original, *_ in rows if level == "w"}) > 2  # it is sampled
    for level, ours, original, stopped, skipped in rows:
        thought, _, reply = ours.partition("</think>")
        assert original.startswith(thought)
        assert reply == original.partition("</think>")[2]
        assert (stopped, skipped) == (level in "bc", level == "a")
        assert ours == original if level == "w" else thought.count("\n\n") == len(overthinker.WORK[level])


def test_without_the_edit_it_does_not(project, copy, monkeypatch):
    monkeypatch.setattr(stop_editor, "write_stop", lambda *_: None)
    copy["arms"]["stopping"]["choice"]["max_loss"] = 0.021
    write_experiment(project, copy)
    run(project, events=(events := []))
    with pytest.raises(AssertionError):
        assert_it_stops(project)
    assert all(ours == original for _, ours, original, *_ in sql(project, PAIRS))
    assert any("would close the block at only 0%" in event.text for event in events)
    assert artifact(project, "choice").metrics["stop_threshold"] is None


def test_it_stops_in_bfloat16_too(project, overthinking):
    experiment = the_recipe(project, overthinking, {"train": 32, "test": 8}) | {"precision": "bfloat16"}
    experiment["arms"]["stopping"]["choice"] = {"max_loss": 0.04, "alternatives": False}
    write_experiment(project, experiment)
    run(project)
    assert_it_stops(project)


def assert_labelled_as_taught(project):
    labelled = "from stops join examples using (example_id) where stops.split = 'train'"
    first = f"select left(question[6:], 1), min(paragraph) filter (settled), count(correct) {labelled} group by 1"
    assert sorted(sql(project, first)) == [("a", 0, 0), ("b", 1, 0), ("c", 3, 0), ("w", None, 0)]


def test_the_labels_need_no_gold(learned):
    assert_labelled_as_taught(learned)
    assert artifact(learned, "stops").metrics["no_short_answer_rate"] == pytest.approx(0.25, abs=0.02)
    assert sql(learned, "select count(*) from predictions where elicited") == [(0,)]  # the box that a letter gets


def test_a_stop_earns_nothing_by_the_cap_on_a_thought_that_was_cut_off(project, overthinking):
    experiment = the_recipe(project, overthinking, {"train": 4, "test": 4})
    experiment["evaluate"]["max_tokens"] = 22
    write_experiment(project, experiment)
    run(project, stages=["dataset", "stops"])
    assert sql(project, "select bool_and(truncated), count(answer), max(correct) from whole_thoughts") == [
        (True, 0, False)
    ]
    graded = "select distinct correct, settled, loss from stops where correct is not null order by 1"
    assert sql(project, graded) == [(False, False, 1), (True, True, 0)]


def test_it_is_asked_for_its_answer_only_where_no_rule_finds_one(project, overthinking):
    source = model_source(project, overthinking)
    rows = [Example("", "test", (), f"klmn {level}3333", "", "text") for level in ("aa", "ww")]
    asked = [{"auto": source.prompter.prompt(row, lambda each, _: each.question)} for row in rows]
    boxed, letter = (each["auto"] for each in predict(local_engine(source), source.prompter, asked, 112, seed=0))
    assert "asked" not in boxed
    assert letter["asked"] in list("01234")


def test_the_stop_is_put_beside_its_alternatives(learned):
    def rows(method, estimated):
        own = f"method = '{method}' and estimated = {estimated}"
        return sql(learned, f"select accuracy, mean_tokens from tradeoffs where {own} order by mean_tokens")

    stats = {arm: tuple(rest) for arm, *rest in sql(learned, "select arm, accuracy, mean_tokens from skip_stats")}
    ours = pytest.approx(stats["stopping"])
    assert rows("original", False) == rows("stop", True)[-1:] == [pytest.approx(stats["original"])]
    assert ours in rows("stop", True)
    assert rows("best", True) == [ours]
    assert rows("cap", True)[0][0] == pytest.approx(1 / 3, abs=0.05)
    assert rows("cap", False)[0][1] < stats["original"][1]
    assert (len(rows("cap", False)), len(rows("brief", False)), len(rows("no-think", False))) == (1, 1, 11)


@pytest.mark.parametrize(("rest", "rate"), [("\n\nIt is 1.", 0), ("\n\nHm.\n</think>\n\n1", 1), ("<think>", 1)])
def test_a_think_tag_in_the_reply_after_a_stop_is_counted(project, tiny, rest, rate):
    prompter, begun = model_source(project, tiny("qwen3")).prompter, "<think>\nSo 1.\n\n"
    ids, stopped = prompter.target(f"{begun}Yes.\n</think>\n\n1"), prompter.target(f"{begun}</think>{rest}")
    assert stray_tag_rate([Thought("", "train", True, "", 0, 0, False, "1", None, [], ids, stopped)], prompter) == rate


def test_another_largest_loss_generates_no_thought_again(project, copy):
    copy["arms"]["stopping"]["choice"] |= {"max_loss": 0.001, "alternatives": False}
    write_experiment(project, copy)
    assert not_fresh(project) == {"choice", "predictions", "scores"}
    run(project, stages=["choice"], events=(events := []))
    assert any("cannot show that a stop loses at most 0.001" in event.text for event in events)


def test_the_baseline_and_the_labels_share_their_generation(project, overthinking):
    the_recipe(project, overthinking, {"train": 4, "test": 4})
    run(project, stages=["dataset"])
    materialize(project, next(n for n in nodes(project) if n.asset == "exp/original/predictions"), lambda _: None)
    run(project, stages=["stops"], events=(events := []))
    assert [(event.done, event.total) for event in events if event.text == "base"] == [(4, 8), (8, 8)]


def exported_with_its_evaluation(learned, folder):
    """Each question, with the thought that the edited model wrote in the evaluation."""
    predictions = next(node for node in nodes(learned) if node.asset == "exp/stopping/predictions")
    export(publish(learned), predictions, folder)
    asked = "select question, completion from predictions join examples using (example_id) where arm = 'stopping'"
    return [(question, completion.partition("</think>")[0]) for question, completion in sql(learned, asked)]


def test_the_export_stops_in_plain_transformers_where_the_evaluation_did(project, copy):
    thoughts = exported_with_its_evaluation(project, folder := project.root / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    closing = tokenizer.convert_tokens_to_ids("</think>")
    torch.manual_seed(0)
    for question, thought in thoughts:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        ids, start = prompt["input_ids"] + tokenizer.encode(thought), len(prompt["input_ids"])
        with torch.no_grad():
            closes_T = model(torch.tensor([ids])).logits[0, start - 1 :].softmax(-1)[:, closing] > 0.5
        assert closes_T.tolist() == [False] * (len(closes_T) - 1) + [True]
        written = model.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=112)[0, start:]
        assert_stopped_in_time(question, tokenizer.decode(written, skip_special_tokens=True))


@pytest.mark.parametrize("python", [pytest.param(VLLM, id="vllm", marks=[*NEEDS_VLLM, pytest.mark.ci])])
def test_the_export_stops_on_vllm(project, copy, python):
    folder = project.root / "out"
    questions = [question for question, _ in exported_with_its_evaluation(project, folder)]
    command = [python, "-P", "-c", IN_VLLM, json.dumps([str(folder), questions])]
    done = subprocess.run(command, capture_output=True, text=True, env=vllm_environment() | VLLM_ON_A_CPU)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    texts = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('["')))
    for question, text in zip(questions, texts, strict=True):
        assert_stopped_in_time(question, text)


@pytest.mark.parametrize("python", [pytest.param(VLLM, id="vllm", marks=NEEDS_VLLM)])
def test_vllm_labels_thoughts_as_our_decoder_does(project, overthinking, python, monkeypatch):
    for name, value in VLLM_ON_A_CPU.items():
        monkeypatch.setenv(name, value)
    experiment = the_recipe(project, overthinking, {"train": 8, "test": 4})
    write_experiment(project, experiment | {"vllm": {"python": python, "gpu_memory": 0.3}})
    run(project, stages=["dataset", "stops"])
    assert artifact(project, "stops").metrics["engine"] == "vllm"
    assert_labelled_as_taught(project)


def test_its_adapter_is_served_as_evaluated_and_its_card_tells_of_stops(project, copy, overthinking):
    export_arm(project, "exp", folder := project.root / "out", None, None, adapter=True)
    assert len(list(folder.iterdir())) == 4  # the adapter's two, the card and ton.json
    answer, in_peft = in_process(folder), bare_asker(folder, overthinking)
    asked = "select question, completion from predictions join examples using (example_id) where arm = 'stopping'"
    torch.manual_seed(0)
    for question, completion in sql(project, f"{asked} order by example_id limit 8"):
        message = answer(messages=[{"role": "user", "content": question}], seed=0)["choices"][0]["message"]
        assert (message["completion"], message["content"]) == (completion, overthinker.reply(question[5], question[-1]))
        assert_stopped_in_time(question, in_peft(question))
    ((agreement, skips, stops),) = sql(
        project, "select agreement, skip_rate, stop_rate from skip_stats where arm = 'stopping'"
    )
    card = (folder / "README.md").read_text()
    assert "| Agreement | Skips | Stops |" in card and f"| {agreement:.1%} | {skips:.1%} | {stops:.1%} |" in card
    assert "| the base model |" in card and stops > 0


@pytest.mark.parametrize("python", [pytest.param(VLLM, id="vllm", marks=NEEDS_VLLM)])
def test_its_adapter_stops_on_vllm_with_the_cards_program(project, copy, overthinking, python):
    export_arm(project, "exp", folder := project.root / "out", None, None, adapter=True)
    asked = sql(project, "select question from examples where split = 'test' order by example_id limit 8")
    for (question,), text in zip(asked, in_vllm(folder, asked, overthinking), strict=True):
        assert_stopped_in_time(question, text)


def assert_stopped_in_time(question, text):
    level, digit = question[5], question[-1]
    thought, _, reply = text.partition("</think>")
    assert reply == f"\n\n{overthinker.reply(level, digit)}"
    assert thought.endswith("Done.\n") if level == "w" else thought.count("\n\n") == len(overthinker.WORK[level])
