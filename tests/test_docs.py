import re
import runpy

import pytest
import yaml

from tests.helpers import ROOT, nodes, run, sql, write_experiment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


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


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
