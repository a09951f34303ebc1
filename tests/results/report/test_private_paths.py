import pytest

from tests.helpers import noisy_rewards, run, tiny_experiment, write_experiment
from ton_pipeline import Model, TonError
from ton_pipeline.cli.export import export_arm, show_report
from ton_pipeline.results.report.private_paths import name_only

SOURCE = """
from ton_pipeline import Row

def rows(path):
    return [Row([path / f"{n}.png"], "How many?", "1", "I see 1.", "test" if n < 2 else "train") for n in range(6)]

def same(answer, gold):
    return answer == gold
"""


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("/home/a b/models/small/", "small"),
        ("~/small", "small"),
        ("../clients/small", "small"),
        ("C:\\Users\\a\\small", "small"),
        ("/home/a/mine.py:reward", "mine.py:reward"),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B"),
        ("data/t.csv", "data/t.csv"),
    ],
)
def test_only_a_path_outside_the_project_is_cut(written, shown):
    assert name_only({"key": [written, 1]}) == {"key": [shown, 1]}


def test_the_report_and_the_export_hold_no_absolute_path(project, tiny, shared):
    root, experiment = project.root, tiny_experiment(project, tiny("smolvlm"))
    (root / "mine.py").write_text(SOURCE)
    experiment["dataset"] = {"source": f"{root}/mine.py:rows", "path": f"{root}/data", "kind": f"{root}/mine.py:same"}
    experiment["grpo"] |= {"steps": 1, "rewards": [f"{root}/{noisy_rewards(project)[0]}"]}
    experiment["evaluate"] |= {"checkpoints": ["grpo"], "max_tokens": 16}
    write_experiment(project, experiment)
    run(project)
    show_report(project, "exp")
    export_arm(project, "exp", folder := root / "export", None, None)
    page, card = project.report("exp").read_text(), (folder / "README.md").read_text()
    assert "<code>smolvlm</code> was trained on 4 examples of <code>data</code>" in page and "mine.py:rows row" in page
    assert "`smolvlm`, taught" in card and '"noise.py:noise"' in card
    assert Model(folder).ask(root / "data/0.png", "How many?", kind="mine.py:same").tokens

    write_experiment(project, experiment | {"model": f"{root}/moved"})
    with pytest.raises(TonError):
        show_report(project, "exp")
    assert "This page is out of date" in project.report("exp").read_text()
    assert [
        file.name for file in [project.report("exp"), *folder.iterdir()] if bytes(shared) in file.read_bytes()
    ] == []
