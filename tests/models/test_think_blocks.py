"""Models that already think, and think tags that are tokens of their own."""

import shutil

import pytest
import torch
import transformers

from tests.helpers import (
    DATA,
    artifact,
    example,
    job_of,
    model_source,
    needs_data,
    run,
    sql,
    tiny_experiment,
    write_experiment,
)
from ton_pipeline.answers.completion import SKIP
from ton_pipeline.answers.native import STYLES
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.bench.random_qwen import chat_template
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.models import token_rows
from ton_pipeline.models.loading import Checkpoint
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Generation, Request
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.stages.inputs import model_of, training_run_of
from ton_pipeline.stages.sft import corpus_of
from ton_pipeline.thoughts import writing as thoughts
from ton_pipeline.thoughts.settings import Thoughts
from ton_pipeline.training.settings import Tuning
from ton_pipeline.training.weights import save_weights, trainable_model

QWEN, GEMMA = "<think>\n\n</think>\n\n", "<|channel>thought\n<channel|>"


@pytest.mark.parametrize(
    ("template", "empty", "prefill"),
    [
        ("qwen3", QWEN, ""),
        ("qwen3_5_think", QWEN, "<think>\n"),
        ("qwen3_5_nothink", QWEN, "<think>\n"),
        ("qwen3_thinking_2507", QWEN, "<think>\n"),
        ("deepseek_r1_distill", QWEN, "<think>\n"),
        ("gemma4", GEMMA, ""),
        ("gemma4_v10", GEMMA, ""),
        ("qwen3_instruct_2507", None, ""),
        ("qwen3_instruct_2507_v2", None, ""),
        ("qwen3_vl", None, ""),
        ("gemma3", None, ""),
    ],
)
def test_the_block_is_found_from_the_template(project, tiny, template, empty, prefill):
    folder = shutil.copytree(tiny("gemma3_text"), project.root / "model")
    (folder / "chat_template.jinja").write_text(chat_template(template))
    prompter = Prompter(folder, Image())
    prompt = prompter.prompt(example(project.root, 0, images=0), think_prompt)
    assert (prompter.native, prompter.block.prefill) == (bool(empty), prefill)
    assert prompter.spelled(prompter.no_thought) == (empty or "")
    skip = empty.removesuffix(">") if empty else "<think>\n\n</think><answer>"  # `><` is one token here
    assert prompter.spelled(prompter.forcing.skip) == skip
    assert ("<answer>" in prompt.message) != prompter.native
    turns = [{"role": "user", "content": prompt.message}]
    own = prompter.tokenizer.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True, enable_thinking=True
    )
    assert prompt.text + prefill == own


@needs_data
def test_the_skip_in_qwens_real_vocabulary(tmp_path):
    real = DATA / "model_configs"
    transformers.AutoTokenizer.from_pretrained(real / "qwen3-vl-4b").save_pretrained(tmp_path)
    shutil.copyfile(real / "qwen3-4b/config.json", tmp_path / "config.json")
    (tmp_path / "chat_template.jinja").write_text(chat_template("qwen3_vl"))
    instruct = Prompter(tmp_path, Image())
    assert (instruct.native, instruct.untrained_tags) == (False, [151667, 151668])
    (tmp_path / "chat_template.jinja").write_text(chat_template("qwen3_5_think"))
    thinking = Prompter(tmp_path, Image())
    forcing, turns = thinking.forcing, [{"role": "user", "content": "?"}]
    off = thinking.tokenizer.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert forcing.skip == tuple(off[-4:]) == (151667, 271, 151668, 271)
    assert (forcing.opening, forcing.thinking, forcing.decision) == ((151667,), (151667, 198), slice(1, 3))
    assert {198, 271, 151668} <= set(forcing.blank)
    assert thinking.untrained_tags == []


@needs_data
def test_a_forced_skip_starts_the_target_in_each_style_of_answer(tmp_path):
    """Here the tags are plain text with no line break after them, so `>` and `<` become one token."""
    real = DATA / "model_configs"
    transformers.AutoTokenizer.from_pretrained(real / "qwen3-vl-4b").save_pretrained(tmp_path)
    shutil.copyfile(real / "qwen3-4b/config.json", tmp_path / "config.json")
    vocabulary = (tmp_path / "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(vocabulary.replace("think>", "unused>"))
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant: <think>{% endif %}"
    )
    prompter = Prompter(tmp_path, Image())
    skip = prompter.forcing.skip
    assert (prompter.spelled(skip), prompter.spelled(prompter.no_thought)) == ("<think></think", "<think></think>")
    assert {prompter.target(prompter.completion(SKIP, "3", style))[: len(skip)] for style in STYLES} == {skip}
    assert prompter.forcing.decision.stop == len(skip)


class Samples:
    """Right from its second try on question 0, and never on the others."""

    def __init__(self, prompter):
        self.prompter, self.tries = prompter, 0

    def generate(self, requests, max_tokens, temperature):
        self.tries += 1
        return [Generation(self.prompter.target(self.reply(request)), False) for request in requests]

    def reply(self, request):
        if "Answer: " in request.prompt.message:
            assert request.forced == self.prompter.forcing.skip
            return self.prompter.completion(SKIP, "I see some shapes.")
        assert (request.forced, request.banned) == self.prompter.forcing.steer("think")
        right = self.tries > 1 and "Which" not in request.prompt.message
        return self.prompter.completion(f"Try {self.tries}.", "0" if right else "9", "boxed")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_thoughts_are_right_samples_and_else_reversed(project, tiny, family):
    source = model_source(project, tiny(family))
    prompter = source.prompter
    examples = [example(project.root, 0, "Which?", "0"), example(project.root, 1, answer="0")]
    tasks = [(each, prompter.prompt(each, thoughts.template(project, "reverse"))) for each in examples]
    found = thoughts.write_thoughts(Thoughts(), 0.1, Samples(prompter), source, tasks)
    assert [(r["origin"], r["thought"], r["fault"]) for r in found] == [
        ("reverse", "I see some shapes.", None),
        ("own", "Try 2.", None),
    ]


def test_sft_keeps_the_models_way_of_answering(project, tiny, monkeypatch):
    prompter = model_source(project, tiny("qwen3_5")).prompter
    monkeypatch.setattr("ton_pipeline.engines.factory.local_engine", lambda *_: Samples(prompter))
    write_experiment(
        project, tiny_experiment(project, tiny("qwen3_5"), thoughts={"supplied": False}, corpus={"dropout": 0})
    )
    run(project, stages=["dataset", "thoughts", "corpus"])
    assert dict(sql(project, "select origin, count(*) from thoughts group by all")) == {"own": 3, "reverse": 6}
    job = job_of(project, "sft")
    targets = {prompter.decode(target.ids) for target in corpus_of(job, training_run_of(job)).targets}
    assert targets == {
        f"<think>\n{thought}\n</think>\n\n\\boxed{{{n}}}"
        for n, thought in enumerate(["Try 2.", *["I see some shapes."] * 2])
    }


def test_weights_that_learned_the_tags_keep_them(project, tiny):
    source = model_source(project, tiny("gemma4"))
    source.checkpoints["sft"] = Checkpoint(project.root, "", own_tower=False, native=False)
    assert source.prompter.decode(source.prompter.forcing.skip) == "<think>\n\n</think><answer>"


@pytest.mark.parametrize("tied", [False, True])
def test_trained_token_rows_are_decoded_saved_and_loaded(project, tiny, tied):
    model = model_source(project, tiny("qwen3_vl_instruct")).load()
    if tied:
        model.config.tie_word_embeddings, model.lm_head.weight = True, model.get_input_embeddings().weight
    model.save_pretrained(folder := shutil.copytree(tiny("qwen3_vl_instruct"), project.root / "model"))
    source = model_source(project, folder)
    model, prompter = trainable_model(source, "base", Tuning(rank=2), 0), source.prompter
    packed = source.packed(model)
    token_rows.train(packed.model, prompter.untrained_tags)
    row = prompter.prompt(example(project.root, 0), think_prompt), prompter.forcing.skip
    changes = [weight for name, weight in model.named_parameters() if name.endswith(".changes")]
    (before,) = packed.log_probs(model, [row])
    (-before.sum()).backward()
    torch.optim.Adam(changes, 0.01).step()
    (after,) = packed.log_probs(model, [row])
    assert len(changes) == 2 - tied
    assert after.sum() > before.sum() + 0.2

    save_weights(model, project.root / "adapter")
    source.checkpoints["sft"] = Checkpoint(project.root / "adapter", "", own_tower=False)
    for engine in (PackedDecoder(packed), local_engine(source, "sft")):
        (decoded,) = engine.generate([Request(row[0], forced=row[1])], len(row[1]), 0)
        assert decoded.forced_log_probs == pytest.approx(after.tolist(), abs=0.02)


def test_the_rows_that_sft_learned_reach_the_last_checkpoint(project, tiny):
    write_experiment(project, tiny_experiment(project, tiny("qwen3_vl_instruct")))
    run(project, stages=["dataset", "thoughts", "corpus", "sft", "grpo"])
    source = model_of(job_of(project, "predictions"))
    base, sft, grpo = (source.load(name).lm_head.weight for name in ("base", "sft", "grpo"))
    assert (sft != base).any(1).nonzero().flatten().tolist() == source.prompter.untrained_tags
    assert torch.equal(sft, grpo)
    assert "think_block" not in artifact(project, "grpo").metrics
