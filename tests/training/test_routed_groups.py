import math

import pytest

from tests.helpers import SKIP, model_source, run, sql, tiny_experiment, write_experiment
from tests.training.test_equals_stock_trl import TUNINGS, arguments, assert_same, disturb, one_step, tasks
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.bench.scripted import scripted_trainer
from ton_pipeline.training.grpo.groups import GroupRewards, RolloutLog
from ton_pipeline.training.grpo.run import grpo_config
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.weights import trainable_model


@pytest.mark.parametrize(("beta", "corrected"), [(0, False), (0.5, False), (0.5, True)])
@pytest.mark.parametrize(("loss_type", "per_pass"), [("grpo", 1), ("grpo", 2), ("dr_grpo", 1)])
def test_a_routed_step_has_the_loss_and_gradient_of_its_formula(project, tiny, loss_type, per_pass, beta, corrected):
    """One thought of the first group is wrong, and one skip of the second."""
    source = model_source(project, tiny("qwen2_5_vl"))
    prompter, work = source.prompter, tasks(source, project.root)[:2]
    blocks = ["<think>Two and one.</think>", "<think>Some.</think>", SKIP, SKIP] * 2
    completions = [prompter.target(f"{b}<answer>{a}</answer>") for b, a in zip(blocks, "34333334", strict=True)]
    advantages = [0.5, -0.5, 0, 0, 0, 0, 0.5, -0.5]
    shape = {"prompts_per_step": 2, "prompts_per_pass": per_pass, "generations": 4, "max_tokens": 60}
    trl = {"loss_type": loss_type, "use_bias_correction_kl": corrected}
    settings = Grpo(steps=1, beta=beta, learning_rate=1e-3, scale_rewards=False, trl=trl, **shape)
    rewards, args = (
        GroupRewards(settings, Scorer(project), prompter, RolloutLog([]), both_modes=True),
        grpo_config(settings, arguments(project, False)),
    )
    model = trainable_model(source, "base", TUNINGS["lora"], 0)
    ours = one_step(scripted_trainer(model, source, TUNINGS["lora"], work, completions, args, rewards, ours=True))

    disturb(model := trainable_model(source, "base", TUNINGS["lora"], 0))
    base = source.load().requires_grad_(False)
    packed, reference, forcing, loss, chances = source.packed(model), source.packed(base), prompter.forcing, 0, []
    for index, (ids, advantage) in enumerate(zip(completions, advantages, strict=True)):
        row, forced = (work[index // 4].prompt, ids), len(forcing.opening if index % 4 < 2 else forcing.skip)
        (log_probs,), (before,) = packed.log_probs(model, [row]), reference.log_probs(base, [row])
        ratio, to_reference = log_probs.exp() / log_probs.detach().exp(), (before - log_probs).exp()
        kl = (to_reference - to_reference.log() - 1) * (ratio if corrected else 1)
        loss += (beta * kl - advantage * ratio)[forced:].sum() / (len(ids) if loss_type == "grpo" else 60) / 8
        if index % 4 == 3:
            chances.append(log_probs[forcing.decision].double().sum().exp().item())
    loss.backward()
    assert_same(ours, (loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}))
    # The engine never samples the image token, which adds a little to every other.
    assert math.log(rewards.log.end_step(1)["skip_rate"]) == pytest.approx(math.log(sum(chances) / 2), abs=0.1)


def test_half_of_each_group_is_forced_each_way(project, tiny):
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"), choice={})
    experiment["grpo"] |= {"think_price": 0.25, "generations": 4, "max_tokens": 32}
    write_experiment(project, experiment)
    run(project, stages=["dataset", "thoughts", "corpus", "sft", "skip_sft", "grpo"])
    figures = f"count(*), count_if(completion like '{SKIP}%'), count_if(completion like '<think%'), max(reward)"
    assert sql(project, f"select mode, {figures} from rollouts group by all order by all") == [
        ("skip", 8, 8, 8, 0),
        ("think", 8, 0, 8, 0),
    ]
