"""What runs on the emulated device. `test_emulated_cuda.py` starts it in processes of its own, with no network."""

import copy
import os
from pathlib import Path

import pytest
import torch

from tests.choosing.test_stopping import assert_it_stops, the_recipe
from tests.emulated_cuda.device import install
from tests.emulated_cuda.graphs import Graph
from tests.helpers import artifact, example, model_source, noisy_rewards, run, sql, tiny_experiment, write_experiment
from tests.tiny_models import FAMILIES, NEWER_FAMILIES, TEXT_FAMILIES
from ton_pipeline.answers.prompts import think_prompt, verbatim_prompt
from ton_pipeline.choosing.stop_editor import StopEditor
from ton_pipeline.choosing.thought import Point, Thought
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.gpu_check import equality
from ton_pipeline.gpu_check.workload import TINY, random_model
from ton_pipeline.models import families
from ton_pipeline.models.paragraphs import paragraphs_of
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed import kv_cache
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Branching, Cutoff, Request
from ton_pipeline.runtime.store.files import read_json
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import trainable_model

EVERY_FAMILY = sorted({*FAMILIES, *TEXT_FAMILIES, *NEWER_FAMILIES} - {"qwen3_vl_thinking"})
WRONG_DEVICE, NOT_IN_A_GRAPH = "Expected all tensors to be on the same device", "not permitted when stream is capturing"


@pytest.fixture(scope="session")
def shared():
    """The folder of tiny models of the test that started this process."""
    return Path(os.environ["SHARED_BY_TESTS"])


@pytest.fixture(scope="module", autouse=True)
def device():
    with install() as placement, pytest.MonkeyPatch.context() as patch:
        # TRL takes its own CUDA kernels on trust, and has plain torch for where there is none.
        patch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
        patch.setattr("trl.kernels.chunked_logprob._MM_OUT_DTYPE", False)
        patch.setattr("trl.trainer.utils._supports_trl_loss_kernel", lambda *_: False)
        yield placement


@pytest.fixture(autouse=True)
def kernel_requests(monkeypatch):
    """Every test fails if the Hub is asked for a kernel, even where the request's failure would be passed over."""
    asked = []

    def ask(repository, *_, **__):
        asked.append(repository)
        raise ConnectionError("The Hub was asked for a kernel.")

    monkeypatch.setattr("kernels.LayerRepository.load", ask)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", ask)
    yield asked
    assert not asked


def test_every_family_is_here(tiny):
    assert {read_json(tiny(family) / "config.json")["model_type"] for family in EVERY_FAMILY} == set(families.FAMILIES)


def prompts_of(project, prompter):
    examples = [example(project.root, n, "How many" + " red" * n, images=int(prompter.sees)) for n in range(2)]
    return [prompter.prompt(each, think_prompt) for each in examples]


def decode(engine, prompter, prompts):
    branching = Branching(lambda ids: len(ids) == 4, prompter.encode("So"), 2)
    requests = [Request(prompt, 0, prompter.forcing.skip[:2]) for prompt in prompts]
    requests += [Request(prompts[0], 1, cutoff=Cutoff(top_k=1), branching=branching)]
    return [(each.ids, each.branches) for each in engine.generate(requests, 8, 0)]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_decoding_by_graphs_equals_the_hosts(project, tiny, family, monkeypatch):
    monkeypatch.setattr(kv_cache, "FIRST_COLUMNS", 4)
    source, replays = model_source(project, tiny(family)), Graph.replays
    prompter, engine = source.prompter, local_engine(source)
    prompts = prompts_of(project, prompter)
    host = PackedDecoder(prompter.packed(source.beneath_adapter("base", on_cpu=True)))
    assert decode(engine, prompter, prompts) == decode(host, prompter, prompts)
    assert Graph.replays > replays


def unrecordable(graph, *_, **__):
    graph.refuse("anything")


@pytest.mark.parametrize(
    ("method", "broken", "said"),
    [("check", unrecordable, "cannot be recorded"), ("replay", lambda graph: None, "other results")],
)
def test_a_graph_that_fails_gives_way_to_plain_steps_and_says_so_once(project, tiny, monkeypatch, method, broken, said):
    monkeypatch.setattr(Graph, method, broken)
    source = model_source(project, tiny("qwen3_5"))  # its states would show a step that was taken twice
    prompter, engine = source.prompter, local_engine(source)
    prompts = prompts_of(project, prompter)
    right = decode(PackedDecoder(prompter.packed(source.beneath_adapter("base", on_cpu=True))), prompter, prompts)
    with pytest.warns(UserWarning, match=said) as warned:
        assert [decode(engine, prompter, prompts) for _ in range(2)] == [right, right]
    assert sum("CUDA graph" in str(each.message) for each in warned) == 1


def test_graphs_can_be_turned_off(project, tiny, monkeypatch):
    monkeypatch.setenv("TON_CUDA_GRAPHS", "0")
    source, replays = model_source(project, tiny("llama")), Graph.replays
    decode(local_engine(source), source.prompter, prompts_of(project, source.prompter))
    assert Graph.replays == replays


def test_the_check_of_a_gpu_misses_only_flash_attention(monkeypatch):
    monkeypatch.setattr(equality, "TOKENS", 20)
    host = torch.device("cpu")  # the emulation has no `with device:`
    monkeypatch.setattr(equality, "random_model", lambda size, gpu, *rest: random_model(size, host, *rest).to(gpu))
    passed = {check.name: check.passed for check in equality.checks(TINY, torch.device("cuda"))}
    assert "CUDA graphs against eager steps, bfloat16" in passed
    assert [name for name in passed if not passed[name]] == ["FlashAttention is in use"]


def gradients_of(runner, model, rows):
    log_probs = torch.cat(runner.log_probs(model.train(), rows))
    log_probs.sum().backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return log_probs.detach().cpu(), torch.cat(gradients).cpu()


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_gradients_equal_the_plain_ones_on_the_host(project, tiny, family):
    source = model_source(project, tiny(family))
    prompter = source.prompter
    rows = [(prompt, prompter.target(text)) for prompt in prompts_of(project, prompter) for text in ("So 3", "So 4")]
    model = trainable_model(source, "base", Tuning(method="full", vision=prompter.sees), 0)
    assert model.device.type == "cuda"
    twin = copy.deepcopy(model).cpu()
    log_probs, gradients = gradients_of(source.runnable(model, train_vision=True), model, rows)
    plain_log_probs, plain_gradients = gradients_of(PlainModel(twin, prompter), twin, rows)
    torch.testing.assert_close(log_probs, plain_log_probs, atol=2e-4, rtol=0)
    assert (gradients - plain_gradients).norm() < 1e-3 * plain_gradients.norm()


def fitted_stop(project, prompter, model, name):
    """Each point's `p_stop`, on thoughts that settle after two paragraphs, and the share that the edit stops."""
    text = prompter.completion("Hm.\n\nSo 1.\n\nYes.\n\nDone.", "1")
    ids = prompter.target(text)
    places = [at for at in range(len(ids)) if paragraphs_of(prompter).is_point(ids[:at])]
    settled = ["So 1." in prompter.decode(ids[:at]) for at in places]
    points = [Point(n, at, 0, "1", settled[n], None, settled[n], not settled[n]) for n, at in enumerate(places)]
    examples = {f"e{n}": example(project.root, n, f"{n}?", images=int(prompter.sees)) for n in range(5)}
    thoughts = [Thought(each, "train", True, text, len(ids), 9, False, "1", None, points, ids) for each in examples]
    editor = StopEditor(model, prompter, verbatim_prompt, examples, thoughts, project.root / name, lambda *_: None)
    records, metrics = editor.fit(0.5, lambda warning: None)
    return [each["p_stop"] for each in records], metrics["stop_rate"]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_stop_is_fitted_as_on_the_host(project, tiny, family):
    source = model_source(project, tiny(family))
    models = {"device": source.load(), "host": source.beneath_adapter("base", on_cpu=True)}
    (p_stops, rate), (hosts_p_stops, hosts_rate) = (
        fitted_stop(project, source.prompter, source.prompter.packed(model.requires_grad_(False)), name)
        for name, model in models.items()
    )
    assert p_stops == pytest.approx(hosts_p_stops, abs=0.02)
    assert rate == hosts_rate


def test_stages_teach_a_model_that_overthinks_to_stop(project, shared, device):
    experiment = the_recipe(project, shared / "overthinker", {"train": 32, "test": 8}) | {"precision": "bfloat16"}
    experiment["arms"]["stopping"]["choice"] = {"max_loss": 0.04, "alternatives": False}
    experiment["evaluate"]["timed"] = 0
    write_experiment(project, experiment)
    before = device.operations
    run(project)
    assert_it_stops(project)
    assert device.operations > before


def write_short_experiment(project, model, **overrides):
    prompter = model_source(project, model).prompter
    experiment = tiny_experiment(project, model, precision="bfloat16", **overrides)
    length, rewards = len(prompter.forcing.skip) + 4, noisy_rewards(project)
    experiment["sft"] |= {"steps": 1, "batch_size": 2}
    experiment["grpo"] |= {"steps": 1, "generations": 4, "max_tokens": length, "rewards": rewards}
    experiment["evaluate"] |= {"max_tokens": length, "checkpoints": ["grpo"], "modes": ["auto"], "splits": ["test"]}
    if not prompter.sees:
        table = project.root / "data" / "t.csv"
        rows = [line.partition(",")[2] for line in table.read_text().splitlines()]
        table.write_text("\n".join(row.replace("many", f"many of {n}") for n, row in enumerate(rows)))
    write_experiment(project, experiment)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_stages_train_and_choose(project, tiny, family, device):
    write_short_experiment(project, tiny(family), choice={}, skip_sft={"steps": 1})
    before = device.operations
    computed = {asset.rpartition("/")[2] for asset in run(project)}
    assert {"sft", "skip_sft", "grpo", "gains", "choice"} <= computed
    assert sql(project, "select count(*) from predictions where p_skip between 0 and 1") == [(3,)]
    assert device.operations > before


@pytest.mark.parametrize(("family", "method"), [("olmo2", "lora"), ("llava", "full")])
def test_a_model_without_the_fast_path_trains_offline(project, tiny, family, method, device):
    write_short_experiment(project, tiny(family), tuning={"method": method})
    before = device.operations
    run(project)
    assert artifact(project, "grpo").content != artifact(project, "sft").content
    assert device.operations > before


def test_planted_kernels_from_the_hub_are_noticed(project, tiny, monkeypatch, kernel_requests):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    with pytest.raises(ConnectionError):
        model_source(project, tiny("llama")).load().train()
    assert kernel_requests.pop()
    kernel_requests.clear()


def test_planted_positions_on_the_host_fail(project, tiny, monkeypatch):
    monkeypatch.setattr(families.Family, "language_inputs", lambda _, positions, *__: {"position_ids": positions.cpu()})
    source = model_source(project, tiny("llama"))
    with pytest.raises(RuntimeError, match=WRONG_DEVICE):
        decode(local_engine(source), source.prompter, prompts_of(project, source.prompter))


def test_planted_gradient_on_the_host_fails():
    weight = torch.ones(3, device="cuda", requires_grad=True)
    doubled = 2 * weight
    doubled.register_hook(lambda gradient: gradient * torch.ones(3))
    with pytest.raises(RuntimeError, match=WRONG_DEVICE):
        doubled.sum().backward()


@pytest.mark.parametrize(
    "wait", [lambda x: x.tolist(), lambda x: x.cpu(), lambda x: x[0].item(), lambda x: x[x > 0], torch.nonzero]
)
def test_planted_wait_in_a_capture_fails(wait):
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=NOT_IN_A_GRAPH), torch.cuda.graph(Graph()):
        wait(values)


def test_planted_python_value_is_frozen_in_a_graph():
    total, step, graph = torch.zeros(1, device="cuda"), torch.tensor(1.0), Graph()
    with torch.cuda.graph(graph):
        total += step
    step += 10
    graph.replay()
    graph.replay()
    assert total.tolist() == [2]
