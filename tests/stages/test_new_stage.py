"""A stage is one file and one line."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, sql, ton, write_experiment

LENGTHS = '''
from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import INT, TEXT, Table

LENGTHS = Table("lengths", {"example_id": TEXT, "words": INT}, name="lengths", description="Words in each question.")


class Lengths(Section):
    most: int = 100


class LengthsKeys(Section):
    lengths: Lengths = Lengths()


class LengthsParams(Params):
    lengths: Lengths


class LengthsStage(Stage[LengthsParams]):
    """How long each question is."""

    keys = LengthsKeys
    tables = (LENGTHS,)
    preview = Preview(LENGTHS, ["words"])

    def plan(self, scope):
        return Planned(LengthsParams(lengths=scope.keys(LengthsKeys).lengths), {"dataset": scope.nodes["dataset"]})

    def run(self, job):
        rows, most = EXAMPLES.read(job.inputs["dataset"]), job.params.lengths.most
        LENGTHS.write(job.out, [row | {"words": min(most, len(row["question"].split()))} for row in rows])
        return {"examples": len(rows)}


STAGE = LengthsStage()
'''
IN_THE_UI = """
from ton_assets.definitions import defs
print({spec.key.to_user_string(): spec.description for spec in defs.resolve_all_asset_specs()}["exp/ton/lengths"])
"""


@pytest.mark.slow
def test_it_appears_in_the_plan_the_ui_the_status_and_the_warehouse(project, tmp_path_factory, tiny):
    copy = tmp_path_factory.mktemp("package")
    stages = shutil.copytree(ROOT / "ton_pipeline", copy / "ton_pipeline") / "stages"
    (stages / "lengths.py").write_text(LENGTHS)
    listing = stages / "__init__.py"
    listing.write_text(listing.read_text().replace('"dataset",\n', '"dataset",\n"lengths",\n'))
    env = os.environ | {"PYTHONPATH": str(copy)}

    experiment = {
        "model": str(tiny("smolvlm")),
        "dataset": {"source": "scenes", "scenes": 2},
        "report": {"baseline": False},
    }
    write_experiment(project, experiment | {"lengths": {"most": 2}})
    assert "✓ exp/ton/lengths" in ton(project, "run", "exp", "--until", "lengths", env=env).stderr
    for table in ("lengths", "history.lengths"):
        assert sql(project, f"select experiment, arm, words, count(*) from {table} group by all") == [
            ("exp", "ton", 2, 4)
        ]
    write_experiment(project, experiment)
    status = {"asset": "exp/ton/lengths", "state": "stale", "reason": "lengths.most 2 → 100"}
    assert status in json.loads(ton(project, "status", "--json", env=env).stdout)
    shown = subprocess.check_output([sys.executable, "-c", IN_THE_UI], cwd=project.root, env=env, text=True)
    assert "lengths.most 2 → 100" in shown.replace("\\", "") and "How long each question is." in shown
