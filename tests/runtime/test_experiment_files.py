import pytest

from tests.helpers import nodes, plan, write_experiment
from ton_assets.graph import build_definitions
from ton_pipeline.project import recipes

START = "model: some/model\ndataset: {source: scenes}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "corpus: {dropuot: 0.5}", "corpus.dropuot: unknown key. Did you mean `dropout`?"),
        (START + "Corpus: {dropout: 0.5}", "Corpus: unknown key. Did you mean `corpus`?"),
        (START + "corpus: {dropout: 50}", "corpus.dropout: it should be less than or equal to 1, not 50"),
        (START + "corpus: {dropout: 50%}", "corpus.dropout: it should be a valid number"),
        (START + "corpus:\n  dropout: 0,5", "corpus.dropout: it should be a valid number"),
        (START + "corpus: 0.5", "corpus: expected keys and values"),
        (START + "corpus:\n\tdropout: 0.5", "Indent with spaces"),
        (START + "sft: {}\nsft: {}", "line 4: `sft` is given twice"),
        (START + "arms: {a: {grpo: {step: 3}}}", "arms.a.grpo.step: unknown key. Did you mean `steps`?"),
        (START + "arms: {a/b: {}}", "arms.a/b: rename the arm"),
        (START + "tuning: {bits: 4, method: full}", "needs `method: lora`"),
        (START + "grpo: {generations: 1}", "grpo.generations"),
        (START + "grpo: {rewards: [mine.py:f]}", "there is no file"),
        (START + "grpo: {trl: {top_entropy_quantile: 0.2}}", "grpo.trl.top_entropy_quantile: unknown key"),
        (START + "grpo: {trl: {epsilon_high: 0.28}}", "nothing is clipped"),
        (START + "grpo: {steps: 3, trl: {num_iterations: 2}}", "a multiple of"),
        (START + "server: {url: 'http://me:secret@host/v1'}", "with no password"),
        (START + "server: {api_key_env: sk-secret}", "never the key itself"),
        (START + "server: {api_key: sk-secret}", "Did you mean `api_key_env`?"),
        (START + "evaluate: {engine: server}", "Give its address in `server.url`"),
        (START + "seeds: [1, 1]", "`seeds` repeats"),
        ("dataset: {source: scenes}", "model: this key is required"),
        ("model: ./gone\ndataset: {source: scenes}", "model: there is no folder"),
        ("model: a/b\ndataset: {source: clever}", "Did you mean `clevr`?"),
        ("model: a/b\ndataset: {source: table, path: t.csv, kind: numbr}", "Did you mean `number`?"),
        ('model: a/b\ndataset: {source: table, path: "C:\\data\\t.csv"}', "single quotes"),
        ("", "expected keys such as `model:`"),
        (START + "#" * 300_000, "over 256 KB"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)), "fewer aliases"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_names_the_key_and_the_remedy_and_spares_other_files(project, text, message):
    write_experiment(project, text)
    write_experiment(project, START, "other")
    planned = plan(project)
    assert planned.broken["exp"].startswith("exp.yaml: ")
    assert message in planned.broken["exp"]
    assert "secret" not in planned.broken["exp"]
    assert list(planned.nodes) == ["other"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_experiment(project, encoding):
    text = START + "sft: {learning_rate: 1e-3}\n"
    file = write_experiment(project, text.replace("1e-3", "0.001"))
    clean = plan(project).version
    file.write_bytes(f"# Größe\n\n{text}".replace("\n", "\r\n").encode(encoding))
    assert plan(project).version == clean


def test_arms_share_the_stages_that_they_do_not_override(project):
    arms = "arms: {ton: {}, 20: {corpus: {dropout: 0.2}, seeds: [0, 1]}, plain: {sft: null}}"
    write_experiment(project, START + arms)
    assets = [node.asset for node in nodes(project)]
    assert assets[:3] == ["exp/dataset", "exp/thoughts", "exp/ton/corpus"]
    assert [asset for asset in assets if "plain" in asset] == [
        f"exp/plain/{s}" for s in ("grpo", "predictions", "scores")
    ]
    assert {"exp/20/seed-0/sft", "exp/20/seed-1/sft"} < set(assets)


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_plans(project, recipe):
    project.init(recipe)
    assert nodes(project, recipe)[-1].stage.name == "scores"


def test_a_bare_question_between_braces_gets_its_remedy(project):
    write_experiment(project, "model: a/b\ndataset: {source: table, path: t.csv, question: How many?}")
    assert "put a question in quotes" in plan(project).broken["exp"]


@pytest.mark.parametrize(
    "text",
    [
        "model: ~models/x\ndataset: {source: scenes}",
        'model: "a\\0b"\ndataset: {path: "t\\0.csv"}',
        START + "vllm: {python: ~envs/python}",
        START + "revision: 2024-13-45",
        START + "seeds: [" + "9" * 5000 + "]",
        START + "? [a, b]\n: 1",
        START + "report: {arm: [a]}",
        START + "server: {url: 'http://[oops'}",
        START + "arms: {a-b: {}, a_b: {}, context: {}, sft: {}}",
        START + "arms: {" + "a" * 150 + ": {}}",
        "model: a/b\ndataset: {source: table, path: ~data/t.csv}",
        "model: a/b\ndataset: {path: " + "x" * 5000 + "}",
        "model: a/b\ndataset: {path: experiments, encoding: nonsense}",
        "model: a/b\ndataset: {source: own.py:read, blob: !!binary /w==, odd: !!set {a}}",
        "parts: {a: {extends: exp}}",
        "parts: {a: {extends: smoke, arms: [[]]}, b: 3}",
        "parts: {}",
    ],
    ids=lambda value: value[-30:],
)
def test_whatever_a_file_holds_the_other_experiments_and_the_ui_work(project, text):
    (project.root / "own.py").write_text("def read(): pass")
    write_experiment(project, text)
    write_experiment(project, START, "other")
    (project.root / "experiments/folder.yaml").mkdir()
    (project.root / "experiments/größe.yaml").symlink_to("nowhere")
    planned = plan(project)
    assert {"folder", "größe"} <= planned.broken.keys() <= {"folder", "größe", "exp"}
    assert planned.nodes["other"] and planned.version
    job = build_definitions(planned).resolve_implicit_global_asset_job_def()
    assert {key.path[0] for key in job.asset_layer.executable_asset_keys} - {"exp"} == {"other", "warehouse"}


def test_a_revision_may_look_like_a_date(project):
    write_experiment(project, START + "revision: 2024-08-26")
    assert nodes(project)[1].params.revision == "2024-08-26"
