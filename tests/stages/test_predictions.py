import math

import pytest
import torch

from tests.helpers import SKIP, artifact, example, model_source, run, sql, tiny_experiment, write_experiment
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines import completions
from ton_pipeline.engines.eliciting import elicited_answer
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.stages.predictions import timed_sample

BASE_ONLY = {"sft": None, "grpo": None}


def test_p_skip_is_the_probability_of_the_whole_empty_block(project, tiny):
    source = model_source(project, tiny("smolvlm"))
    prompter, engine = source.prompter, local_engine(source)
    prompt = prompter.prompt(example(project.root, 0), think_prompt)
    (records,) = completions.predict(engine, prompter, [{"auto": prompt, "think": prompt}], 40)
    with torch.no_grad():
        (scored,) = engine.model.log_probs(engine.model.model, [(prompt, prompter.forcing.skip)])
    assert len(scored[prompter.forcing.decision]) > 2
    assert math.log(records["auto"]["p_skip"]) == pytest.approx(float(scored[prompter.forcing.decision].sum()), abs=0.1)
    assert records["think"]["p_skip"] == records["auto"]["p_skip"]
    assert records["think"]["completion"].strip().startswith("<think>")


def test_the_base_model_is_not_handicapped_by_the_format_and_a_cut_reply_is_no_skip(project, tiny, monkeypatch):
    replies = {"direct": "0", "auto": "0", "think": "<think>The left", "skip": f"{SKIP}<answer>0</answer>"}

    def predict(engine, prompter, batch, max_tokens, **_):
        record = {"prompt_tokens": 9, "completion_tokens": 3, "thought_tokens": 0, "p_skip": 0.45, "frame": [1, 1]}
        return [
            {mode: record | {"completion": replies[mode], "truncated": mode == "think"} for mode in prompts}
            for prompts in batch
        ]

    monkeypatch.setattr(completions, "predict", predict)
    write_experiment(project, tiny_experiment(project, tiny("smolvlm"), **BASE_ONLY))
    run(project)
    third = pytest.approx(1 / 3)
    assert sql(project, "select mode, accuracy, format_rate, skip_rate, truncated_rate from skip_stats") == [
        ("auto", third, 0, 0, 0),
        ("direct", third, 0, 0, 0),
        ("skip", third, 1, 1, 0),
        ("think", 0, 0, 0, 1),
    ]
    greedy_and_sampled = sql(project, "select skip_rate, mean_p_skip from skip_stats where mode = 'auto'")
    assert greedy_and_sampled == [(0, pytest.approx(0.45))]


@pytest.mark.slow
def test_the_batch_size_changes_no_completion(project, tiny):
    results = []
    for size in (1, 4):
        evaluate = {"batch_size": size, "max_tokens": 16 + size, "splits": ["train"]}  # another limit, another cache
        write_experiment(project, tiny_experiment(project, tiny("qwen2_5_vl"), **BASE_ONLY, evaluate=evaluate))
        run(project)
        results.append(sql(project, "select completion from predictions order by example_id, mode"))
    assert len(set(results[0])) > 4
    assert all(long.startswith(short.rstrip("�")) for (short,), (long,) in zip(*results, strict=True))


def test_another_tolerance_generates_nothing_again(project, tiny):
    experiment = tiny_experiment(project, tiny("smolvlm"), **BASE_ONLY)
    write_experiment(project, experiment)
    run(project)
    before = artifact(project, "predictions").key
    write_experiment(project, experiment | {"scoring": {"tolerance": 0.2}})
    assert run(project) == ["exp/ton/scores"]
    assert artifact(project, "predictions").key == before


def test_a_skip_that_is_only_scored_gives_the_same_results_and_is_not_written_out(project, tiny):
    source = model_source(project, tiny("smolvlm"))
    prompter, decoder, lengths = source.prompter, local_engine(source), []
    prompt = prompter.prompt(example(project.root, 0), think_prompt)

    class Counting:
        def generate(self, *arguments):
            lengths.append(len((generations := decoder.generate(*arguments))[1].ids))
            return generations

    (alone,), (both,) = (
        completions.predict(Counting(), prompter, [dict.fromkeys(modes, prompt)], 48)
        for modes in (["auto"], ["auto", "skip"])
    )
    assert alone["auto"] == both["auto"] | {"p_skip": pytest.approx(both["auto"]["p_skip"], rel=1e-4, abs=0)}
    assert lengths[0] == len(prompter.forcing.skip) < lengths[1]


def test_the_timed_sample_has_skips_and_thoughts_in_their_shares():
    rows = [
        {"split": "test", "example_id": str(n), "thought_tokens": 30 * (n >= 75), "completion_tokens": 9}
        for n in range(100)
    ]
    assert [row["thought_tokens"] for row in timed_sample(rows, 8)] == [0] * 6 + [30] * 2
    assert timed_sample(rows[:3], 8) == rows[:3]


def test_a_model_that_thinks_is_sampled_with_draws_that_depend_on_the_prompt_and_the_seed_alone(project, tiny):
    source = model_source(project, tiny("smollm3"))
    prompter, engine = source.prompter, local_engine(source)
    asked = [{"auto": prompter.prompt(example(project.root, 0, each, images=0), think_prompt)} for each in "ab"]

    def last(batch, seed):
        return completions.predict(engine, prompter, batch, 12, seed=seed)[-1]["auto"]["ids"]

    assert last(asked, 0) == last(asked[1:], 0)
    assert len({last(asked, seed) for seed in (0, 1, None)}) == 3


@pytest.mark.parametrize(("gold", "asked", "kept"), [("", "18", "18"), ("", "Dear Sam", None), ("7", "seven", "seven")])
def test_an_elicited_answer_counts_only_where_the_prompt_has_a_short_one(project, gold, asked, kept):
    record = {"completion": "<think>\nHm.\n</think>\n\nDear Sam,\n\nshe has 18 left after all that.", "asked": asked}
    assert elicited_answer(record, example(project.root, 0, answer=gold, images=0)) == kept
