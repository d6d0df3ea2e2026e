"""The `xfm` command. Each subcommand reads its config before it imports anything slow."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.errors import Interrupted, UserError
from pipeline.runtime import process

if TYPE_CHECKING:
    from pipeline.config import Config

app = typer.Typer(
    help="Factorization machines, from raw logs to TF Serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a config key. Repeatable."),
]
BeamArgs = Annotated[
    list[str] | None, typer.Argument(metavar="[-- BEAM_OPTIONS]", help="Beam's own options.")
]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A file, folder or glob of raw rows.")]
Version = Annotated[
    int | None, typer.Option(min=1, help="The export to use; default: the one being served.")
]


def _load(path: Path, sets: list[str] | None, beam_args: list[str] | None = None) -> "Config":
    from pipeline.config import load_config

    if beam_args and not beam_args[0].startswith("--"):
        raise UserError(
            f"unexpected argument {beam_args[0]!r}. Quote a glob, so that the shell leaves it"
        )
    return load_config(path, sets or ())


def _show_metrics(found: dict[str, Any]) -> None:
    from pipeline.evaluation.tables import metrics_table
    from pipeline.runtime.console import console, show

    if found.keys() & {"validation", "test", "before_update"}:
        console.print()
        show(metrics_table(found))


@app.command()
def demo() -> None:
    """Generate a synthetic ad log and a config in ./xfm-demo, and run them."""
    from pipeline.runtime.console import console, say
    from pipeline.workflows.demo import write_demo

    config = write_demo(Path("xfm-demo"))
    say("demo", f"a synthetic ad log and its config are in {config.parent}/")
    run(config)
    console.print(
        f"\nNext: xfm predict {config} xfm-demo/next-day.csv --output scores.csv", soft_wrap=True
    )


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or glob.")],
    label: Annotated[
        str, typer.Option(help="The label's column; with no header, its number from 0.")
    ] = "label",
) -> None:
    """Print a config inferred from the data."""
    from pipeline.workflows.init import draft_config

    sys.stdout.buffer.write(draft_config(data, label).encode())


@app.command()
def run(
    path: ConfigFile,
    beam_args: BeamArgs = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Replace a model that has daily updates.")
    ] = False,
    sets: Sets = None,
) -> None:
    """Preprocess, train, evaluate and export, skipping what is up to date."""
    config = _load(path, sets, beam_args)
    from pipeline import api

    _show_metrics(api.run(config, beam_args or (), restart))


@app.command()
def preprocess(path: ConfigFile, beam_args: BeamArgs = None, sets: Sets = None) -> None:
    """Turn raw logs into TFRecords, and print the data report."""
    config = _load(path, sets, beam_args)
    from pipeline.evaluation.tables import fields_table, splits_table
    from pipeline.model.architecture import Architecture
    from pipeline.runtime.console import console, show
    from pipeline.training.starting import announce_memory
    from pipeline.workflows.planning import prepared_records

    records = prepared_records(config, beam_args or ())
    report = records.report
    head = Architecture.of(config).build_head(records.schema)
    announce_memory(config, records.schema, head, "preprocess")
    for table in (splits_table(report), fields_table(report)):
        console.print()
        show(table)


@app.command()
def train(path: ConfigFile, sets: Sets = None) -> None:
    """Train on the records, or resume."""
    config = _load(path, sets)
    from pipeline import api

    api.train(config)


@app.command()
def evaluate(
    path: ConfigFile,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score an export on labelled rows instead.")
    ] = None,
    version: Version = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE.json", help="Also write the metrics here.")
    ] = None,
    sets: Sets = None,
) -> None:
    """Write metrics.json and report.html, or print an export's metrics on a file."""
    config = _load(path, sets)
    if output and not output.lower().endswith(".json"):
        raise UserError(f"cannot write {output}: metrics go to a .json file")
    from pipeline import api
    from pipeline.runtime import files
    from pipeline.runtime.console import console

    if output and data and files.absolute(output) in files.expand([data]):
        raise UserError(f"{output} is an input. Choose another output")
    with redirect_stdout(sys.stderr) if data else nullcontext():  # the JSON stands alone
        found = api.evaluate(config, data, version)
    if output:
        files.write_json(output, found)
    if data:
        console.print(json.dumps(found), soft_wrap=True)
    else:
        _show_metrics(found)


@app.command()
def export(
    path: ConfigFile,
    item_vectors: Annotated[
        str | None, typer.Option(metavar="FILE.parquet", help="Also write item vectors.")
    ] = None,
    sets: Sets = None,
) -> None:
    """Check and publish the next SavedModel version."""
    config = _load(path, sets)
    from pipeline import api

    api.export(config, item_vectors)


@app.command()
def update(
    path: ConfigFile,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="The new logs.")],
    force: Annotated[bool, typer.Option("--force", help="Publish although checks fail.")] = False,
    sets: Sets = None,
) -> None:
    """Continue the served model on new logs, and export the next version."""
    config = _load(path, sets)
    from pipeline import api

    _show_metrics(api.update(config, data, force))


@app.command()
def predict(
    path: ConfigFile,
    source: Input,
    output: Annotated[str, typer.Option(metavar="FILE.csv", help="CSV, TSV or Parquet.")],
    beam_args: BeamArgs = None,
    version: Version = None,
    sets: Sets = None,
) -> None:
    """Score raw rows with the export, in their order."""
    config = _load(path, sets, beam_args)
    from pipeline.runtime.console import say
    from pipeline.serving.batch import Scorer
    from pipeline.serving.outputs import predict_file

    scorer = Scorer(config, version)
    rows, bad = predict_file(scorer, source, output, beam_args or ())
    say(
        "predict",
        f"{rows:,} rows in {output}, by version {scorer.folder.rpartition('/')[2]}"
        + (f"; {bad:,} have an error and no score" if bad else ""),
    )
    for name, share in scorer.unknown_shares(source).items():
        say("predict", f"{name}: the model does not know {share:.0%} of the first rows' values")


@app.command()
def explain(
    path: ConfigFile,
    source: Input,
    rows: Annotated[int, typer.Option(min=1, max=1000, help="How many of the first rows.")] = 3,
    top: Annotated[int, typer.Option(min=1, help="How many terms for each.")] = 8,
    version: Version = None,
    sets: Sets = None,
) -> None:
    """Show why rows scored as they did."""
    config = _load(path, sets)
    from pipeline.serving.batch import Scorer
    from pipeline.serving.outputs import show_explanations

    show_explanations(Scorer(config, version), source, rows, top)


@app.command()
def compare(
    path: ConfigFile,
    models: Annotated[str, typer.Option(help="Separated by commas.")] = "fm,fwfm,deepfm",
    sets: Sets = None,
) -> None:
    """Train several models and the linear baseline, and pick by validation."""
    from pipeline.config.variants import variant

    config, names = _load(path, sets), [name.strip().lower() for name in models.split(",")]
    for name in names:
        variant(config, name)
    from pipeline import api
    from pipeline.runs.layout import RunFolder
    from pipeline.runtime.console import console, show

    table = api.compare(config, names)
    console.print()
    show(table)
    picked = RunFolder.of(variant(config, table["model"][0])).copy_of("config.yaml")
    console.print(f"\nNext: use {picked} with xfm tune, predict or update", soft_wrap=True)


@app.command()
def tune(
    path: ConfigFile,
    trials: Annotated[int, typer.Option(min=1, help="In all, resumed ones included.")] = 30,
    sets: Sets = None,
) -> None:
    """Search the model's settings on the validation rows, and write the best config."""
    config = _load(path, sets)
    from pipeline import api

    api.tune(config, trials)


@app.command()
def serve(
    path: ConfigFile,
    public: Annotated[
        bool,
        typer.Option("--public", help="Use the server on PATH, which listens on every interface."),
    ] = False,
    sets: Sets = None,
) -> None:
    """Start TF Serving, from PATH or with Docker."""
    config = _load(path, sets)
    from pipeline.serving import server

    server.serve(config, public)


@app.command()
def route(
    path: ConfigFile, stable: int | None = None, canary: int | None = None, sets: Sets = None
) -> None:
    """Point the server's stable and canary labels at versions."""
    config = _load(path, sets)
    from pipeline.runs import commands

    moves = {"stable": stable, "canary": canary}
    commands.route(config, {label: number for label, number in moves.items() if number is not None})


@app.command()
def status(
    path: ConfigFile,
    as_json: Annotated[bool, typer.Option("--json", help="Everything, for programs.")] = False,
    sets: Sets = None,
) -> None:
    """List the run's versions, and say which is served."""
    config = _load(path, sets)
    from pipeline.runs import commands
    from pipeline.runs.status import show_status

    found = commands.status(config)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show_status(found, config)


@app.command()
def rollback(
    path: ConfigFile,
    to: Annotated[int | None, typer.Option(min=1, help="Default: the version before.")] = None,
    sets: Sets = None,
) -> None:
    """Serve an earlier version. The next update builds on it."""
    config = _load(path, sets)
    from pipeline.runs import commands

    commands.rollback(config, to)


@app.command()
def prune(
    path: ConfigFile,
    keep: Annotated[int, typer.Option(min=0, help="How many of the newest versions stay.")],
    sets: Sets = None,
) -> None:
    """Delete older checkpoints, records and exports; never a served or labelled one."""
    config = _load(path, sets)
    from pipeline.runs import commands

    commands.prune(config, keep)


def main() -> None:
    process.take_over()
    try:
        app()
    except (UserError, OSError, MemoryError) as error:
        if process.debugging():
            raise
        hint = "out of memory. Lower model.dim or train.batch_size, or give fields fewer buckets"
        reason = f"{hint} {error}".strip() if isinstance(error, MemoryError) else error
        print(f"xfm: {reason}", file=sys.stderr)
        sys.exit(130 if isinstance(error, Interrupted) else 1)
