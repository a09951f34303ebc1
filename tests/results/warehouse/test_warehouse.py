import subprocess
import sys

import pytest

from tests.helpers import run, sql, write_experiment
from tests.results.warehouse.empty import empty_tables
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.loading import run_scripts

HOLDER = """
import sys, duckdb
db = duckdb.connect("warehouse.duckdb", read_only=sys.argv[1] == "True")
if sys.argv[1] == "False":
    db.execute("create table notes as select 1")
for _ in range(2):
    print(db.execute("select count(*) from examples").fetchone()[0], flush=True)
    sys.stdin.readline()
"""


def draw(project, scenes):
    write_experiment(project, {"model": "a/b", "dataset": {"source": "scenes", "scenes": scenes}})
    run(project, stages=["dataset"])


@pytest.mark.parametrize("read_only", [True, False])
def test_a_connection_held_elsewhere_neither_blocks_a_run_nor_breaks(project, read_only):
    draw(project, 3)
    command = [sys.executable, "-c", HOLDER, str(read_only)]
    with subprocess.Popen(
        command, cwd=project.root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as holder:
        assert holder.stdout.readline() == "6\n"
        assert sql(project, "select count(*) from examples") == [(6,)]
        for _ in range(2):
            draw(project, 5)
            assert sql(project, "select count(*) from examples") == [(10,)]
        assert holder.communicate("\n\n")[0] == "6\n"
    assert holder.returncode == 0
    assert sql(project, "select count(*) from examples") == [(10,)]


def test_queries_cannot_write(project):
    draw(project, 1)
    with pytest.raises(TonError, match="read-only"):
        sql(project, "delete from examples")


def test_a_folder_with_odd_characters_works(tmp_path):
    project = Project(tmp_path / "it's [v1] a=b *")
    draw(project, 2)
    assert sql(project, "select count(*) from examples") == [(4,)]


def test_every_table_and_column_has_its_own_comment(project):
    draw(project, 1)
    own = "select column_name from duckdb_columns() where not internal and schema_name = 'main'"
    vague = f"{own} and (comment is null or comment like 'A column%')"
    assert sorted(sql(project, vague)) == [("difficulty",), ("objects",)]


@pytest.fixture
def db():
    with empty_tables() as db:
        for column in ("domain", "episode", "episode_step", "episode_length"):
            db.execute(f"alter table examples add {column} text")
        run_scripts(db, "held_out", "views", "navigation", "paper")
        yield db


def add(db, rows, experiment="e", arm="ton"):
    """Each row is an image or episode, its step, and whether the answer is right."""
    for index, (group, step, correct) in enumerate(rows):
        length = 4 if group != "cut" else 9
        db.execute(
            "insert into examples (experiment, example_id, image_hash, domain, episode, episode_step, episode_length) "
            "values (?, ?, ?, 'general', ?, ?, ?)",
            [experiment, index, group, group, step, length],
        )
        db.execute(
            "insert into predictions by name select ? experiment, ? arm, ? example_id, ? correct, 0 seed, "
            "'grpo' as checkpoint, 'test' split, 'auto' as mode, true correct_type, true skipped, 10 completion_tokens",
            [experiment, arm, index, correct],
        )


def test_the_interval_is_wilsons_and_allows_for_shared_images(db):
    add(db, [(n, 0, n < 30) for n in range(40)], "apart")
    add(db, [(n // 4, 0, n < 120) for n in range(160)], "shared")
    intervals = db.execute("select accuracy_low, accuracy_high from skip_stats").fetchall()
    assert intervals == [pytest.approx((0.598, 0.858), abs=0.001)] * 2


def test_the_navigation_metrics(db):
    whole = [("a", step, True) for step in range(4)] + [("b", step, step != 1) for step in range(4)]
    add(db, [*whole, ("cut", 0, True), ("cut", 1, False)], "paper-table3-3b")
    columns = "n, type_accuracy, accuracy, episodes, episode_success, goal_progress, tokens_per_task"
    assert db.execute(f"select {columns} from navigation_stats").fetchall() == [(10, 1, 0.8, 2, 0.5, 0.625, 40)]
    shown = db.execute("select method, published_accuracy, accuracy from paper_table3 where accuracy > 0").fetchall()
    assert shown == [("TON", 0.6, 0.8)]
