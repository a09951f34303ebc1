import io
import re
import runpy
import shlex
import shutil

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from tests.helpers import ROOT, nodes, run, sql, ton, write_csv, write_experiment
from ton_pipeline.cli.app import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# These would run for long or until stopped, so here their command lines get only as far as the call.
ENDLESS = [
    "ton_pipeline.cli.doctor.run_doctor",
    "ton_assets.ui.serve",
    "ton_pipeline.cli.bench.run_bench",
    "ton_pipeline.cli.trial.run_trial",
    "uvicorn.Server.run",
]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_the_reference_is_current():
    made = runpy.run_path(ROOT / "docs/make_reference.py")
    assert made["FILE"].read_text() == made["page"]()


def test_the_sql_runs(project):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "scenes": 2}})
    run(project, stages=["dataset"])
    assert len([sql(project, block) for block in blocks("sql")]) > 3


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block[:25])
def test_the_yaml_is_an_experiment(project, block):
    (project.root / "mine.py").write_text("\n".join(blocks("python")))
    content = yaml.safe_load(block)
    write_experiment(
        project, content if "parts" in content else {"model": "a/b", "dataset": {"source": "scenes"}} | content
    )
    assert nodes(project)


def ton_commands(page):
    lines = (line for block in blocks("sh", [page]) for line in block.replace("\\\n", "").splitlines())
    commands = (shlex.split(line, comments=True) for line in lines)
    return [words[words.index("ton") + 1 :] for words in commands if "ton" in words]


def test_the_commands_run(project, tiny, monkeypatch, capsys):
    """In the tutorial's project, with a tiny model. Its experiment stands in for every other."""
    tutorial, called = ROOT / "docs/tutorial.md", []
    monkeypatch.chdir(project.root)
    for name in ENDLESS:
        monkeypatch.setattr(name, lambda *_, name=name, **__: called.append(name))
    monkeypatch.setattr("ton_pipeline.cli.serve.socket.create_server", lambda _: io.StringIO())
    monkeypatch.setattr("ton_pipeline.cli.run.start_forkserver", lambda _: None)
    exec(blocks("py", [tutorial])[0], {})
    shutil.copy("new/75.png", "receipt.png")
    write_csv(project.root / "table.csv", [("image", "question"), ("receipt.png", "What is the total?")])
    experiment = yaml.safe_load(blocks("yaml", [tutorial])[0]) | {"model": str(tiny("talking")), "precision": "float32"}
    experiment["image"]["max_pixels"], experiment["sft"]["steps"], experiment["skip_sft"]["steps"] = 4096, 1, 1
    experiment["dataset"]["limit"] = {"train": 8, "validation": 2, "test": 2}
    write_experiment(project, experiment, "shapes")
    run(project, "shapes")
    ton(project, "run", "shapes")  # records the outputs in Dagster, so that no later run starts it in this process

    for page in dict.fromkeys([tutorial, *PAGES]):
        for words in ton_commands(page):
            if words[0] in ("run", "probe", "estimate", "export", "report"):
                words[1] = "shapes"
            if words[0] == "export":
                shutil.rmtree(words[2], ignore_errors=True)
            if words[0] == "init":
                (project.root / "experiments" / f"{words[1]}.yaml").unlink(missing_ok=True)
            for flag in {"--out", "--project"} & set(words):
                words[words.index(flag) + 1] = (
                    "." if flag == "--project" else f"{page.stem}-{words[words.index(flag) + 1]}"
                )
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, (page.name, words, done.output)
    assert set(called) == set(ENDLESS)
    assert len(pd.read_csv("tutorial-answers.csv").completion.dropna()) == 6
    capsys.readouterr()
    exec(blocks("py", [ROOT / "docs/shipping.md"])[-1], {})
    assert "receipt.png" in capsys.readouterr().out


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_lead_to_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w/.]*)#([^)]+)", page.read_text())]
    assert links
    assert [link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))] == []
