import pytest

from tests.helpers import (
    PreemptedError,
    artifact,
    noisy_rewards,
    run,
    sql,
    stop_after,
    tiny_experiment,
    ton,
    write_csv,
    write_experiment,
)
from ton_pipeline.cli.export import export_arm
from ton_pipeline.errors import TonError
from ton_pipeline.training.step_log import StepLog

MEASURES = "accuracy, skip_rate, mean_tokens, format_rate"


def learnable(project, tiny):
    experiment = tiny_experiment(project, tiny("llama"), tuning={"method": "full"})
    rows = [(f"{n}?", 1, "One.", "train" if n < 16 else "validation" if n < 21 else "test") for n in range(24)]
    write_csv(project.root / "data/t.csv", [("question", "answer", "thought", "split"), *rows])
    experiment["sft"] = {"steps": 60, "batch_size": 2, "learning_rate": 0.02}
    experiment["grpo"] |= {"max_tokens": 40, "learning_rate": 1e-4, "rewards": noisy_rewards(project)}
    experiment["evaluate"] |= {"max_tokens": 40, "modes": ["auto"], "checkpoints": ["grpo"]}
    return experiment


def test_a_run_that_its_learning_rate_ruins_half_way_exports_its_best_step(project, tiny, monkeypatch, capsys):
    def ruin(self, args, state, control, lr_scheduler, **_):
        if self.run.stage == "grpo" and state.global_step >= 3:
            lr_scheduler.optimizer.param_groups[0]["lr"] = 1

    monkeypatch.setattr(StepLog, "on_pre_optimizer_step", ruin)
    experiment = learnable(project, tiny) | {"validation": {"every": 20, "keep": "best"}}
    write_experiment(project, experiment)
    run(project, stages=["dataset", "thoughts", "corpus", "sft"])
    assert sql(project, "select list(step), max(n) from validation_steps") == [([20, 40, 60], 5)]

    experiment["grpo"] |= {"steps": 7, "generations": 4, "temperature": 1.5, "rewards": []}
    write_experiment(
        project, experiment | {"validation": {"every": 3, "keep": "best"}, "execution": {"checkpoint_seconds": 0}}
    )
    run(project, stages=["sft"])
    with pytest.raises(PreemptedError):
        run(project, events=stop_after(5))
    run(project)
    curve = sql(project, "select step, utility, kept from validation_steps where stage = 'grpo' order by step")
    assert curve == [(0, 2, False), (3, 2, True), (6, 0, False), (7, 0, False)]
    kept = sql(project, f"select {MEASURES} from validation_steps where stage = 'grpo' and kept")
    assert sql(project, f"select {MEASURES} from skip_stats where split = 'validation'") == kept
    export_arm(project, "exp", project.root / "export", None, None)
    said = "GRPO kept the weights of step 3 of 7"
    assert said in capsys.readouterr().out and said in (project.root / "export/README.md").read_text()


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("llava", marks=pytest.mark.slow)])
def test_validation_changes_no_weight_and_never_reads_the_test_split(project, tiny, family):
    experiment = tiny_experiment(project, tiny(family), arms={"plain": {}, "watched": {"validation": {"every": 1}}})
    experiment["dataset"]["fractions"] = {"validation": 0.2}
    (project.root / "own.py").write_text(
        "def noise(completion, example):\n    assert example.split != 'test'\n    return len(set(completion.text))\n"
    )
    experiment["grpo"]["rewards"] = ["own.py:noise"]
    write_experiment(project, experiment)
    run(project, stages=["dataset", "thoughts", "corpus", "sft", "grpo"])
    plain, watched = sql(project, "select folder from artifacts where stage = 'grpo'")
    weights = [(project.root / folder / "model/adapter_model.safetensors").read_bytes() for folder in plain + watched]
    assert plain != watched and weights[0] == weights[1]
    steps = sql(project, "select arm, stage, list(step), max(step) filter (kept) from validation_steps group by all")
    assert sorted(steps) == [("watched", "grpo", [0, 1, 2], 2), ("watched", "sft", [1, 2], 2)]


def test_without_a_validation_split_no_best_step_can_be_asked_for(project, finished):
    write_experiment(project, finished | {"validation": {"keep": "best"}})
    with pytest.raises(TonError, match="no best step to keep"):
        run(project, stages=["sft"])
    write_experiment(project, finished | {"validation": {}})
    run(project, stages=["sft"], events=(events := []))
    assert any("is not validated" in event.text for event in events)
    assert "kept_step" not in artifact(project, "sft").metrics


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_divide_the_examples_and_keep_the_best_weights(project, tiny, strategy):
    experiment = learnable(project, tiny) | {"execution": {"devices": 2, "strategy": strategy}}
    experiment["grpo"] |= {"steps": 4, "learning_rate": 1, "rewards": [], "generations": 4, "temperature": 1.2}
    write_experiment(project, experiment | {"validation": {"every": 20, "keep": "best"}})
    assert "GRPO kept the weights of step 0 of 4" in ton(project, "run", "exp").stdout
    kept = sql(project, f"select n, {MEASURES} from validation_steps where stage = 'grpo' and kept")
    assert sql(project, f"select n, {MEASURES} from skip_stats where split = 'validation'") == kept
