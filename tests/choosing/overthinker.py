"""A tiny thinking model that is taught to overthink: it checks its answer again and again after it has it.

A question is a level and a digit, which is the answer. At level `a` the model knows that from the start. At `b` it
needs one paragraph and at `c` three, and guesses 0 before. Level `w` asks for a letter, which has no short answer.
"""

import random
import shutil

import torch
import transformers

from tests.helpers import model_source
from ton_pipeline.example import Example
from ton_pipeline.models.paragraphs import CUE
from ton_pipeline.project import Project

WORK = {"a": [], "b": ["So {}."], "c": ["Hm.", "Um.", "So {}."], "w": ["Hm.", "Um."]}
CHECKS = ["Ok.", "Yes."]
LETTER = "Hi,\n\nI do so go on a lot to you as I do."
STEPS = 320


def question(level, digit, rng):
    return f"{''.join(rng.choices('klmnop', k=4))} {level * 2}{str(digit) * 4}"


def reply(level, answer):
    return LETTER if level == "w" else f"It is:\n\n\\boxed{{{answer}}}"


def teach(folder, base):
    """`base` is a tiny model whose tokenizer and template it takes. Its heads are wide enough for vLLM."""
    shutil.copytree(base, folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"hidden_size": 128, "intermediate_size": 256, "head_dim": 64})
    config.update({"num_attention_heads": 2, "num_key_value_heads": 1})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    source, rng = model_source(Project(folder.parent), folder), random.Random(0)
    model, digits = source.load(), source.prompter.encode("01234")
    packed, optimizer = source.packed(model), torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    for step in range(STEPS):
        lessons = [each for level in "abcw" for each in _lessons(source.prompter, level, rng)]
        log_probs = packed.log_probs(model, [(prompt, given + taught) for prompt, given, taught in lessons])
        taught_T = torch.cat([own[len(given) :] for own, (_, given, _) in zip(log_probs, lessons, strict=True)])
        weight_T = torch.tensor([5.0 if token in digits else 1.0 for _, _, taught in lessons for token in taught])
        loss = -(weight_T * taught_T).mean()
        optimizer.param_groups[0]["lr"] = 4e-3 * min(1, (step + 1) / 20, 2 * (1 - step / STEPS))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.95)
    model.save_pretrained(folder)


def _lessons(prompter, level, rng):
    """A whole completion, and the reply and the short answer after a stop. The stop itself is never taught."""
    digit, encode = rng.randint(1, 4), prompter.encode
    prompt = prompter.prompt(Example("", "train", (), question(level, digit, rng), "", "text"), lambda e, _: e.question)
    paragraphs = [each.format(digit) for each in WORK[level]] + rng.choices(CHECKS, k=4)
    thought = "<think>\n" + "".join(f"{each}\n\n" for each in paragraphs)
    yield prompt, (), prompter.target(f"{thought}Done.\n</think>\n\n{reply(level, digit)}")
    for is_asked in (False, True):
        count = rng.choice([rng.randint(0, len(WORK[level])), rng.randint(0, len(paragraphs))])
        stopped = "<think>\n" + "".join(f"{each}\n\n" for each in paragraphs[:count]) + "</think>"
        answer = digit if count >= len(WORK[level]) and level != "w" else 0
        if is_asked:
            yield prompt, encode(f"{stopped}\n\n{CUE}"), prompter.target(f"{{{answer}}}")
        else:
            yield prompt, encode(stopped), prompter.target(f"\n\n{reply(level, answer)}")
