import dagster as dg
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

from tests.helpers import nodes, run, sql, tiny_experiment, write_experiment
from ton_assets.graph import build_definitions
from ton_assets.launch import dagster_home, launch
from ton_assets.previews import escape
from ton_pipeline.pipeline.plan import plan_project
from ton_pipeline.project import recipes


def stale_in_dagster(project):
    graph = build_definitions(plan_project(project)).resolve_asset_graph()
    with dg.DagsterInstance.from_config(str(dagster_home(project))) as instance:
        resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
        return {key.path[-1] for key in graph.get_all_asset_keys() if resolver.get_status(key) != StaleStatus.FRESH}


def test_every_recipe_loads_with_descriptions_beside_a_broken_file(project):
    for recipe in recipes():
        project.init(recipe)
    write_experiment(project, "model: [", "broken")
    definitions = build_definitions(plan_project(project))
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    assert all(spec.description for spec in specs)
    assert {dg.AssetKey(["broken", "error"]), dg.AssetKey(["smoke", "ton", "grpo"])} < {spec.key for spec in specs}


def test_dagster_marks_exactly_the_descendants_of_an_edit(project, tiny):
    experiment = tiny_experiment(project, tiny("smolvlm"))
    write_experiment(project, experiment)
    run(project)
    assert launch(plan_project(project), nodes(project)) == {}
    assert stale_in_dagster(project) == set()

    write_experiment(project, experiment | {"corpus": {"dropout": 0.8}})
    assert stale_in_dagster(project) == {"corpus", "sft", "grpo", "predictions", "scores", "warehouse", "report"}
    assert "needs exp/ton/corpus" in launch(plan_project(project), [nodes(project)[3]])["exp/ton/sft"]
    assert launch(plan_project(project), [nodes(project)[2]]) == {}
    assert stale_in_dagster(project) == {"sft", "grpo", "predictions", "scores", "warehouse", "report"}
    assert sql(project, "select stage from artifacts") == [("dataset",), ("thoughts",), ("corpus",)]


def test_text_stays_text_in_a_preview():
    assert escape("![x](y) <b>|\n") == r"\!\[x\]\(y\) \<b\>\|⏎"
