from tests.helpers import DATA, example, model_source, needs_data, run, sql
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.bench.labelling import PARAGRAPHS, Labelling
from ton_pipeline.bench.math_prompts import write_table
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.engines.generate import GenerateEngine


def test_both_sides_of_the_workload_stops_give_the_same_labels(project, tiny):
    source = model_source(project, tiny("smolvlm"))
    prompts = [source.prompter.prompt(example(project.root, seed), think_prompt) for seed in range(2)]
    work = Labelling(source.prompter, prompts, 0)
    labels = work.in_one_pass(local_engine(source))
    assert [len(answers) for answers in labels] == [PARAGRAPHS] * 2
    assert len({answer for answers in labels for answer in answers}) > 2
    assert labels == work.in_a_loop(GenerateEngine(source.load().eval(), source.prompter))


@needs_data
def test_the_recipe_smollm3_math_is_fitted_without_golds_and_tested_with_them(project):
    project.init("smollm3-math")
    write_table(project, DATA)
    run(project, "smollm3-math", stages=["dataset"])
    assert sql(
        project, "select split, data_set, count(*), count_if(answer <> '') from examples group by all order by all"
    ) == [
        ("bbh", "bbh", 40, 40),
        ("test", "gsm8k", 120, 120),
        ("test", "svamp", 120, 120),
        ("train", "gsm8k", 200, 0),
        ("train", "mawps", 200, 0),
        ("writing", "writing", 10, 0),
    ]
