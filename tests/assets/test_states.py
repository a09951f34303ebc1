"""What the UI is told of a project, read back from Dagster's definitions and its instance."""

import re

import dagster as dg
import pytest

from tests.helpers import artifact, nodes, plan, run, sql, states, write_experiment
from ton_assets import previews
from ton_assets.graph import build_definitions
from ton_assets.notes import STALE_TAG, sentence
from ton_pipeline.cli.export import show_report
from ton_pipeline.errors import TonError
from ton_pipeline.results.report.pictures import chart
from ton_pipeline.training.tables import STEPS

DROPOUT = "corpus.dropout 0.5 → 0.8"


def descriptions(project):
    specs = build_definitions(plan(project)).resolve_all_asset_specs()
    return {spec.key.to_user_string(): spec.description for spec in specs}


def tagged(project):
    graph = build_definitions(plan(project)).resolve_asset_graph()
    return {key.to_user_string() for key in dg.AssetSelection.from_string(f'tag:"{STALE_TAG}"').resolve(graph)}


def rows_of(markdown):
    header, _, *rows = (line.strip("| ").replace("\\", "").split(" | ") for line in markdown.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_later_stage_and_the_report_name_the_key_that_changed(project, finished):
    show_report(project, "exp")
    write_experiment(project, finished | {"corpus": {"dropout": 0.8}})
    later = [f"exp/ton/{stage}" for stage in ("sft", "grpo", "predictions", "scores")]
    for stages in ([], ["corpus"]):
        run(project, stages=stages)
        assert [states(project)[asset].reason for asset in later] == [DROPOUT] * 4
        assert all(descriptions(project)[asset].startswith(f"Stale: {DROPOUT}") for asset in [*later, "exp/report"])
    assert "Stale" not in descriptions(project)["exp/ton/corpus"]


def test_the_tag_selects_what_went_stale_and_what_that_needs_but_nothing_else_that_never_ran(project, finished):
    show_report(project, "exp")
    write_experiment(project, finished | {"corpus": {"dropout": 0.9}}, "new")
    assert tagged(project) == set()
    write_experiment(project, finished | {"corpus": {"adaptive": True}})
    stages = ("pass_rates", "corpus", "sft", "grpo", "predictions", "scores")
    assert tagged(project) == {"exp/report", *(f"exp/ton/{stage}" for stage in stages)}
    write_experiment(project, finished | {"report": {"baseline": False, "margin": 0.2}})
    assert tagged(project) == {"exp/report"}


def test_a_broken_file_is_described_in_plain_text_and_its_page_says_to_mend_it(project, finished):
    show_report(project, "exp")
    write_experiment(project, finished | {"corpus": {"dropuot": 0.8}})
    assert re.fullmatch(
        r"exp\.yaml: corpus\.dropuot: [\w .]+ Did you mean `dropout`\?", descriptions(project)["exp/BROKEN_FILE"]
    )
    before = project.report("exp").read_text()
    with pytest.raises(TonError, match="dropuot"):
        show_report(project, "exp")
    notice = project.report("exp").read_text().partition('id="out-of-date"')[2].partition("</p>")[0]
    assert "out-of-date" not in before and "ton run" not in notice
    assert "Did you mean <code>dropout</code>? Mend the experiment's file first" in notice


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("seeds [0] → [0, 1]; grpo.think_price\n0.1", "seeds [0] → [0, 1]; grpo.think_price 0.1."),
        ("![x](y) <b>", "` ![x](y) <b> `"),
        ("`a`` *b*", "``` `a`` *b* ```"),
    ],
)
def test_a_description_has_no_backslashes_and_no_active_markdown(message, shown):
    assert sentence(message) == shown


def test_most_samples_of_the_scores_are_the_trained_models_own_choices(project, finished):
    finished["evaluate"]["checkpoints"] = ["base", "sft", "grpo"]
    write_experiment(project, finished)
    run(project)
    shown = previews.metadata(project, nodes(project)[-1], artifact(project, "scores"))["samples"].value
    own = [(row["checkpoint"], row["mode"]) == ("grpo", "auto") for row in rows_of(shown)]
    assert own == [True] * 3 + [False] * 3  # it has three test rows

    table = rows_of(previews.warehouse_metadata(project)["skip_stats"].value)
    assert list(table[0])[:6] == ["arm", "accuracy", "skip_rate", "mean_tokens", "mode", "format_rate"]
    assert (table[0]["checkpoint"], table[0]["mode"], len(table)) == (
        "grpo",
        "auto",
        len(sql(project, "from skip_stats")),
    )


def test_the_curve_that_the_ui_shows_is_that_of_the_stored_losses(project, finished):
    node, made = next(node for node in nodes(project) if node.stage.name == "sft"), artifact(project, "sft")
    losses = [(step["step"], step["loss"]) for step in STEPS.read(made)]
    shown = re.findall(r"\((data:.*?)\)", previews.metadata(project, node, made)["curves"].value)
    assert min(loss for _, loss in losses) > 0 and chart({"loss": losses}, "step", "loss") in shown
