import pytest

from tests.helpers import nodes, plan, run, tiny_experiment, write_experiment
from ton_pipeline.cli.variants import read_edits, write_variant
from ton_pipeline.errors import TonError

START = "model: some/model\ndataset: {source: scenes}\n"
NO_BASELINE = START + "report: {baseline: false}\n"


def values(project, stage, read, name="exp"):
    return {node.arm: read(node.params) for node in nodes(project, name) if node.stage.name == stage}


def test_a_sweep_of_three_rates_writes_its_thoughts_once(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), corpus={"dropout": [0.2, 0.5, 0.8]}))
    corpora = [f"exp/ton-dropout-0_{digit}/corpus" for digit in (2, 5, 8)]
    assert run(project, stages=["dataset", "thoughts", "corpus"]) == ["exp/dataset", "exp/thoughts", *corpora]
    name = write_variant(project, "exp", {"corpus.dropout": [0.5, 1]})
    assert run(project, name, ["dataset", "thoughts", "corpus"]) == [f"{name}/ton-dropout-1/corpus"]


def test_lists_combine_and_leave_alone_the_arms_and_keys_that_have_their_own(project):
    lists = "sft: {steps: [1, 2]}\ngrpo: {steps: [3, 4]}\nevaluate: {modes: [auto, skip]}\nseeds: [0, 1]\n"
    write_experiment(project, NO_BASELINE + lists + "arms: {a: {}, b: {sft: null, grpo: {steps: 9}}}")
    swept = {f"a-sft-steps-{sft}-grpo-steps-{grpo}": grpo for sft in (1, 2) for grpo in (3, 4)}
    assert values(project, "grpo", lambda params: params.grpo.steps) == swept | {"b": 9}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("corpus: {dropout: [0.2, 5]}", "arms.ton-dropout-5.corpus.dropout: it should be less than"),
        ("corpus: {dropout: [0.2, 0.2]}", "List each value once"),
        ("corpus: {dropout: []}", "corpus.dropout: it should be a valid number"),
        (f"sft: {{steps: {[*range(1, 21)]}, epochs: {[*range(1, 21)]}}}", "400 arms, over the limit of 256"),
        ("corpus: {dropout: [0.2, 0.5]}\nreport: {arm: ton}", "there is no arm `ton`"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_sweep_says_why(project, text, message):
    write_experiment(project, START + text)
    assert message in plan(project).broken["exp"]


def test_set_writes_a_copy_that_follows_the_file_and_never_replaces_the_users_own(project):
    file = write_experiment(project, NO_BASELINE + "sft: {steps: 5}")
    edits = read_edits(["sft.learning_rate=1e-3"])
    for steps in (5, 6):
        file.write_text(text := NO_BASELINE + f"sft: {{steps: {steps}}}")
        name = write_variant(project, "exp", edits)
        assert values(project, "sft", lambda p: (p.sft.steps, p.sft.learning_rate), name) == {"ton": (steps, 0.001)}
        assert file.read_text() == text
    write_experiment(project, START, name)
    with pytest.raises(TonError, match="is your own"):
        write_variant(project, "exp", edits)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (["corpus.dropout"], "expected a key and its value"),
        (["corpus.dropout=[0.2"], "--set corpus.dropout: the value is not YAML"),
        (["sft.steps=1", "sft.steps=2"], "given twice"),
        (["corpus.dropuot=0.2"], "Did you mean `dropout`"),
        (["choice=null"], "Set `arms.routed.choice`"),
        (["arms.ruoted.grpo.think_price=0.2"], "Did you mean `routed`"),
    ],
)
def test_a_bad_set_says_why_and_writes_nothing(project, edits, message):
    with pytest.raises(TonError, match=message):
        write_variant(project, "quickstart", read_edits(edits))
    assert not project.own_experiments()
