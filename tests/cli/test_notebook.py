import pytest

from tests.helpers import write_experiment
from ton_pipeline import TonError, open_project


@pytest.mark.slow
def test_a_notebook_runs_a_variant_and_reads_frames(project, finished, capsys):
    opened = open_project(project.root)
    results = opened.run("exp", set={"corpus.dropout": 0.2})
    assert set(results.experiment) == {"exp-corpus-dropout-0_2"} and results.accuracy.dtype == float
    assert "Report: " in capsys.readouterr().out
    assert opened.sql("select count(distinct key) n from artifacts where stage = $s", {"s": "thoughts"}).n[0] == 1

    write_experiment(project, "model: 3", "other")
    states = opened.status().set_index("asset").state
    assert (states["exp/ton/sft"], states["other"]) == ("fresh", "broken")
    with pytest.raises(TonError, match=r"^--arm: there is no arm `tun`"):
        opened.run("exp", arms=["tun"])
    with pytest.raises(TonError, match="read-only"):
        opened.sql("drop table examples")
