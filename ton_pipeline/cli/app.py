"""The commands and their arguments."""

import importlib.metadata
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ton_pipeline import machine
from ton_pipeline.cli.temporary_folder import shorten_temporary_folder
from ton_pipeline.errors import advice_for
from ton_pipeline.project import Project, recipes

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Folder = Annotated[
    Path | None,
    typer.Option(
        "--project", help="The project folder. By default the current one.", file_okay=False, show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


class Mode(StrEnum):
    auto = "auto"
    think = "think"
    skip = "skip"
    dial = "dial"


class Engine(StrEnum):
    auto = "auto"
    vllm = "vllm"
    transformers = "transformers"


Export = Annotated[Path, typer.Argument(help="A folder that `ton export` wrote.", exists=True, file_okay=False)]
ModeOption = Annotated[Mode, typer.Option(help="`dial` skips where p_skip is above the threshold.")]
Threshold = Annotated[float | None, typer.Option(min=0, max=1, help="It implies `dial`. By default the export's.")]
Temperature = Annotated[float | None, typer.Option(min=0, max=2, help="By default that of the evaluation.")]
Seed = Annotated[int, typer.Option(help="Of the sampling, at a temperature above 0.")]
Base = Annotated[
    Path | None, typer.Option(help="For an adapter, the folder of its base model.", exists=True, file_okay=False)
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Kind = Annotated[str | None, typer.Option(help="The kind of answer. By default the question shows it.")]


def _project(context: typer.Context, folder: Path | None) -> Project:
    """`--project` may stand before the command or after it."""
    return Project((folder or context.obj or Path()).resolve())


def _clean_up_when_terminated(context: typer.Context) -> None:
    """For this command, SIGTERM unwinds the stack as Ctrl-C does, so that its temporary files are removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    context.call_on_close(lambda: signal.signal(signal.SIGTERM, before))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ton {importlib.metadata.version('ton-pipeline')}")
        raise typer.Exit


@app.callback()
def ton(
    context: typer.Context,
    project: Folder = None,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Teach a vision-language model when to think."""
    context.obj = project


@app.command()
def init(
    context: typer.Context, recipe: Annotated[str | None, typer.Argument()] = None, project: Folder = None
) -> None:
    """Write experiments/RECIPE.yaml. With no name, list the recipes."""
    if recipe:
        from ton_pipeline.cli.json_schema import attach_schema

        attach_schema(file := _project(context, project).init(recipe))
        print(f"Wrote {file}")
        return
    for name, file in recipes().items():
        print(f"{name:18}{file.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


@app.command()
def run(
    context: typer.Context,
    experiment: Annotated[str, typer.Argument(help="An experiment, or a recipe to start one from.")],
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")] = None,
    arm: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this arm. Repeat for more.")] = None,
    trial: Annotated[
        bool, typer.Option("--trial", help="Run a few steps of each stage, and project the rest.")
    ] = False,
    project: Folder = None,
    edits: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Run a copy with this value. A list, `[1, 2]`, is a sweep."),
    ] = None,
) -> None:
    """Materialize what is stale or missing, and print the results."""
    from ton_pipeline.cli.run import run_experiment
    from ton_pipeline.cli.variants import read_edits, write_variant

    if edits:
        experiment = write_variant(_project(context, project), experiment, read_edits(edits))
    run_experiment(_project(context, project), experiment, until, arm or [], trial=trial)


@app.command()
def probe(
    context: typer.Context,
    experiment: Annotated[str, typer.Argument(help="An experiment, or a recipe to start one from.")],
    examples: Annotated[int, typer.Option(min=8, max=4096, help="How many held-out examples to ask.")] = 64,
    arm: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Try only this arm. Repeat for more.")] = None,
    project: Folder = None,
) -> None:
    """Run a trial, and also show what thinking gains and how many tokens skipping can save."""
    from ton_pipeline.cli.probe import run_probe

    run_probe(_project(context, project), experiment, arm or [], examples)


@app.command()
def estimate(
    context: typer.Context,
    experiment: Annotated[str, typer.Argument(help="An experiment or a recipe.")],
    gpu_memory: Annotated[
        float | None, typer.Option(min=1, metavar="GB", help="The memory of one card. By default this machine's.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many cards there are.")] = None,
    as_json: AsJson = False,
    project: Folder = None,
) -> None:
    """Estimate each stage's peak memory and disk, from the model's configuration alone."""
    from ton_pipeline.cli.estimate import show_estimate

    show_estimate(_project(context, project), experiment, gpu_memory, gpus, as_json=as_json)


@app.command()
def status(
    context: typer.Context,
    experiment: Annotated[str | None, typer.Argument()] = None,
    as_json: AsJson = False,
    project: Folder = None,
) -> None:
    """Show whether each asset is fresh, stale or missing, and why."""
    from ton_pipeline.cli.status import show_status

    show_status(_project(context, project), experiment, as_json=as_json)


@app.command()
def ui(
    context: typer.Context, port: Annotated[int, typer.Option(min=1, max=65535)] = 3000, project: Folder = None
) -> None:
    """Serve the Dagster UI on 127.0.0.1. It follows edits to the experiments."""
    from ton_assets.ui import serve

    serve(_project(context, project), port)


@app.command()
def sql(
    context: typer.Context,
    query: str,
    output: Annotated[Format, typer.Option("--format")] = Format.table,
    project: Folder = None,
) -> None:
    """Run a read-only query on the warehouse."""
    from ton_pipeline.cli import printing
    from ton_pipeline.results.warehouse.query import query as run_query

    printers = {Format.table: printing.print_table, Format.csv: printing.print_csv, Format.json: printing.print_json}
    printers[output](run_query(_project(context, project), query, unfinished=True))
    if output == Format.table and "history" not in query.lower():
        printing.print_out_of_date(_project(context, project))


@app.command()
def score(
    context: typer.Context,
    file: Annotated[
        Path, typer.Argument(help="JSON Lines with `completion` and `answer`.", exists=True, dir_okay=False)
    ],
    kind: Annotated[str, typer.Option(help="number, text, choice, point, action or file.py:function.")],
    paper: Annotated[bool, typer.Option("--paper", help="Score as the paper's scripts do.")] = False,
    project: Folder = None,
) -> None:
    """Score anyone's completions, and print a JSON line for each."""
    from ton_pipeline.cli.score import score_file

    score_file(_project(context, project), file, kind, paper=paper)


@app.command()
def report(context: typer.Context, experiment: str, project: Folder = None) -> None:
    """Write reports/EXPERIMENT.html from the results that are fresh."""
    from ton_pipeline.cli.export import show_report

    show_report(_project(context, project), experiment)


@app.command()
def export(
    context: typer.Context,
    experiment: str,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    arm: Annotated[str | None, typer.Option(help="By default the one that the report judges.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default the arm's first.")] = None,
    project: Folder = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the change, as a PEFT adapter.")] = False,
) -> None:
    """Write a trained model with its processor, its prompt and a model card."""
    from ton_pipeline.cli.export import export_arm

    _clean_up_when_terminated(context)
    export_arm(_project(context, project), experiment, folder, arm, seed, adapter=adapter)


@app.command()
def ask(
    folder: Export,
    images: Annotated[list[Path] | None, typer.Argument(exists=True, dir_okay=False)] = None,
    *,
    question: str,
    mode: ModeOption = Mode.auto,
    threshold: Threshold = None,
    trust: Trust = False,
    as_json: AsJson = False,
    kind: Kind = None,
    temperature: Temperature = None,
    seed: Seed = 0,
    base: Base = None,
) -> None:
    """Ask an exported model one question, after its images if it has any, and see whether it thought."""
    os.environ.update(machine.QUIET)
    from ton_pipeline.cli.ask import ask_model
    from ton_pipeline.cli.predict import Loading
    from ton_pipeline.serving.options import Options

    options = Options.of(mode=mode.value, threshold=threshold, kind=kind, temperature=temperature, seed=seed)
    ask_model(Loading(folder, base, trust), images or [], question, options, as_json=as_json)


@app.command()
def predict(
    context: typer.Context,
    folder: Export,
    table: Annotated[Path, typer.Argument(help="A table of images and questions, or a folder of images.", exists=True)],
    out: Annotated[Path, typer.Option(help="A new .csv, .jsonl or .parquet file.", dir_okay=False)],
    question: Annotated[str | None, typer.Option(help="One question for every row.")] = None,
    mode: ModeOption = Mode.auto,
    threshold: Threshold = None,
    kind: Kind = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Lower it if memory runs out.")] = 64,
    image_column: Annotated[str | None, typer.Option(help="By default it is found by its name.")] = None,
    question_column: Annotated[str | None, typer.Option(help="By default it is found by its name.")] = None,
    image_root: Annotated[str | None, typer.Option(help="Where image paths start. By default at the table.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The worksheet, where several have data.")] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of a text file.")] = "utf-8-sig",
    trust: Trust = False,
    temperature: Temperature = None,
    seed: Seed = 0,
    base: Base = None,
) -> None:
    """Answer every row of a table, or every image of a folder. After an interruption, run it again to go on."""
    os.environ.update(machine.QUIET)
    from ton_pipeline.cli.predict import SOME_ROWS_FAILED, Loading, predict_table
    from ton_pipeline.data.settings import Table
    from ton_pipeline.serving.options import Options

    columns = {role: name for role, name in {"image": image_column, "question": question_column}.items() if name}
    reading = {"columns": columns, "question": question, "image_root": image_root, "sheet": sheet, "encoding": encoding}
    source = Table.model_validate(reading | {"path": str(table)})
    options = Options.of(mode=mode.value, threshold=threshold, kind=kind, temperature=temperature, seed=seed)
    _clean_up_when_terminated(context)
    if not predict_table(Loading(folder, base, trust), source, out, options, batch_size):
        raise typer.Exit(SOME_ROWS_FAILED)


@app.command()
def serve(
    context: typer.Context,
    folder: Export,
    flags: Annotated[list[str] | None, typer.Argument(help="After `--`, flags for vLLM's engine.")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    engine: Annotated[Engine, typer.Option(help="`auto` is vLLM where it is installed, with a GPU.")] = Engine.auto,
    vllm_python: Annotated[
        Path | None, typer.Option(help="The interpreter of another environment that has vLLM.", exists=True)
    ] = None,
    trust: Trust = False,
    base: Base = None,
    allow_image_host: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="Fetch image addresses on this host. Repeat for more."),
    ] = None,
) -> None:
    """Serve an exported model on 127.0.0.1, with an OpenAI-compatible API that answers as `ton ask` does."""
    os.environ.update(machine.QUIET)
    from ton_pipeline.cli.serve import Serving
    from ton_pipeline.cli.serve import serve as start
    from ton_pipeline.serving.loading import Export

    _clean_up_when_terminated(context)
    serving = Serving(port, engine.value, vllm_python, flags or [], allow_image_host or [])
    start(Export(folder.resolve(), base, trust=trust), serving)


@app.command()
def gc(
    context: typer.Context,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    project: Folder = None,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="EXP", help="Give up what this deleted or broken experiment made.")
    ] = None,
) -> None:
    """Show what no experiment uses, and remove it on confirmation."""
    from ton_pipeline.cli.gc import collect

    collect(_project(context, project), forget or [], confirmed=yes)


@app.command()
def bench(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default all.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds for each side.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Time our training and evaluation against stock TRL and transformers."""
    from ton_pipeline.cli.bench import run_bench

    run_bench(workloads or [], rounds, as_json=as_json)


@app.command()
def doctor(
    vllm_python: Annotated[
        Path | None, typer.Option(help="The interpreter of another environment that has vLLM.", exists=True)
    ] = None,
) -> None:
    """Run a tiny random model through every stage on this machine, and print what works. It downloads nothing."""
    from ton_pipeline.cli.doctor import run_doctor

    run_doctor(vllm_python)


def main() -> None:
    os.environ.update(machine.NO_TELEMETRY)
    shorten_temporary_folder()
    try:
        app()
    except Exception as error:
        if (advice := advice_for(error, "the project")) is None:
            raise
        sys.exit(f"Error: {advice}")
