"""The `xfm` command. Each subcommand reads its config before it imports anything slow."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.config import Config
from pipeline.errors import Interrupted, UserError
from pipeline.runs.configs import load_config
from pipeline.runtime import process
from pipeline.runtime.console import console, say, show
from pipeline.runtime.libraries import LazyModule
from pipeline.workflows.variants import variant

if TYPE_CHECKING:
    from pipeline import api
    from pipeline.lifecycle import commands
else:
    api, commands = LazyModule("pipeline.api"), LazyModule("pipeline.lifecycle.commands")

app = typer.Typer(
    help="Factorization machines, from raw logs to TF Serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help="A YAML config; for scoring and serving, also an export's folder."
    ),
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable."),
]
BeamArgs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- BEAM_OPTIONS]", help="Apache Beam pipeline options."),
]
Input = Annotated[str, typer.Argument(metavar="INPUT", help="A file, folder or glob of raw rows.")]
Version = Annotated[
    int | None, typer.Option(min=1, help="The export to use; default: the one being served.")
]


def with_config(command: Callable[..., None]) -> Callable[..., None]:
    """Register a subcommand whose first argument is loaded from CONFIG and `--set`."""

    def load_and_run(path: ConfigFile, *, sets: Sets = None, **options: Any) -> None:
        beam_args = options.get("beam_args")
        if beam_args and not beam_args[0].startswith("--"):
            raise UserError(f"unexpected argument {beam_args[0]!r}. Put a glob in quotes")
        command(load_config(path, sets or ()), **options)

    # Typer reads the signature, so build one with CONFIG and --set in place of `config`.
    path, sets, _ = inspect.signature(load_and_run).parameters.values()
    _, *others = inspect.signature(command).parameters.values()
    vars(load_and_run)["__signature__"] = inspect.Signature([path, *others, sets])
    app.command(command.__name__, help=command.__doc__)(load_and_run)
    return command


def _split_beam_args(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into paths and the Beam options that follow them."""
    paths = list(takewhile(lambda word: not word.startswith("--"), arguments))
    return paths, arguments[len(paths) :]


def _show_metrics(results: dict[str, Any]) -> None:
    from pipeline.evaluation.tables import metrics_table

    if results.keys() & {"validation", "test", "before_update"}:
        console.print()
        show(metrics_table(results))


@app.command()
def demo() -> None:
    """Generate a synthetic ad log and a config in ./xfm-demo, and run them."""
    from pipeline.workflows.demo import write_demo

    config = write_demo(Path("xfm-demo"))
    say("demo", f"a synthetic ad log and its config are in {config.parent}/")
    run(load_config(config))
    console.print(
        f"\nNext: xfm predict {config} xfm-demo/next-day.csv --output scores.csv", soft_wrap=True
    )


@app.command()
def init(
    data: Annotated[list[str], typer.Argument(metavar="DATA", help="A file, folder or glob.")],
    label: Annotated[
        str | None, typer.Option(help="The label column: its name, or its index from 0.")
    ] = None,
    objective: Annotated[str | None, typer.Option(help="Default: inferred from the label.")] = None,
    implicit: Annotated[
        bool, typer.Option("--implicit", help="Implicit feedback: every row is a positive.")
    ] = False,
    tables: Annotated[
        list[str] | None, typer.Option("--table", metavar="FILE", help="A side table. Repeatable.")
    ] = None,
) -> None:
    """Print a config inferred from the data."""
    from pipeline.workflows.init import draft_config

    if len(data) > 1:
        raise UserError(
            f"unexpected argument {data[1]!r}. Give one file, a folder or a quoted glob"
        )
    draft = draft_config(data[0], label, objective, implicit, tables or ())
    sys.stdout.buffer.write(draft.encode())


@with_config
def run(
    config: Config,
    beam_args: BeamArgs = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Retrain, replacing a daily updated model.")
    ] = False,
) -> None:
    """Preprocess, train, evaluate and export, skipping what is up to date."""
    _show_metrics(api.run(config, beam_args or (), restart))


@with_config
def preprocess(config: Config, beam_args: BeamArgs = None) -> None:
    """Turn raw logs into TFRecords, and print the data report."""
    from pipeline.evaluation.tables import fields_table, splits_table
    from pipeline.lifecycle.plan import prepared_records
    from pipeline.training.building import table_bytes, with_dim

    records = prepared_records(config, beam_args or ())
    report = records.report
    table_bytes(with_dim(config, records), records, "preprocess")
    for table in (splits_table(report), fields_table(report)):
        console.print()
        show(table)


@with_config
def train(config: Config) -> None:
    """Train on the preprocessed records, or resume from a checkpoint."""
    api.train(config)


@with_config
def evaluate(
    config: Config,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score an export on labelled rows instead.")
    ] = None,
    version: Version = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE.json", help="Also write the metrics here.")
    ] = None,
) -> None:
    """Write metrics.json and report.html, or print an export's metrics on a file."""
    if output and not output.lower().endswith(".json"):
        raise UserError(f"cannot write {output}: metrics go to a .json file")
    from pipeline.runtime import files, listing

    if output and data and files.absolute(output) in listing.expand([data]):
        raise UserError(f"{output} is an input. Choose another output")
    with redirect_stdout(sys.stderr) if data else nullcontext():  # only JSON goes to stdout
        results = api.evaluate(config, data, version)
    if output:
        files.write_json(output, results)
    if data:
        console.print(json.dumps(results), soft_wrap=True)
    else:
        _show_metrics(results)


@with_config
def export(
    config: Config,
    item_vectors: Annotated[
        str | None, typer.Option(metavar="FILE.parquet", help="Also write item vectors.")
    ] = None,
) -> None:
    """Check and publish the next SavedModel version."""
    api.export(config, item_vectors)


@with_config
def update(
    config: Config,
    data: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DATA...] [-- BEAM_OPTIONS]",
            help="The new logs; with none, side tables are refreshed.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Publish even if checks fail.")] = False,
) -> None:
    """Train the served model incrementally on new logs, and export the next version."""
    logs, beam_args = _split_beam_args(data or [])
    _show_metrics(api.update(config, logs, force, beam_args))


@with_config
def predict(
    config: Config,
    source: Input,
    output: Annotated[str, typer.Option(metavar="FILE.csv", help="CSV, TSV or Parquet.")],
    beam_args: BeamArgs = None,
    version: Version = None,
) -> None:
    """Score raw rows with an export, keeping their order."""
    from pipeline.serving.batch import Scorer
    from pipeline.serving.exports import Export
    from pipeline.serving.outputs import predict_file

    scorer = Scorer(config, Export.of(config, version))
    rows, bad = predict_file(scorer, source, output, beam_args or ())
    say(
        "predict",
        f"{rows:,} rows in {output}, by version {scorer.folder.rpartition('/')[2]}"
        + (f"; {bad:,} have an error and no score" if bad else ""),
    )
    for name, fraction in scorer.unknown_shares(source).items():
        say("predict", f"{name}: {fraction:.0%} of the first rows' values are out of vocabulary")


@with_config
def explain(
    config: Config,
    source: Input,
    rows: Annotated[int, typer.Option(min=1, max=1000, help="Number of rows to explain.")] = 3,
    top: Annotated[int, typer.Option(min=1, help="Number of terms per row.")] = 8,
    version: Version = None,
) -> None:
    """Show how fields and field pairs contribute to the first rows' scores."""
    from pipeline.serving.batch import Scorer
    from pipeline.serving.exports import Export
    from pipeline.serving.outputs import show_explanations

    show_explanations(Scorer(config, Export.of(config, version)), source, rows, top)


@with_config
def recommend(
    config: Config,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ROWS] [-- BEAM_OPTIONS]", help="Contexts; default: all users."),
    ] = None,
    output: Annotated[str, typer.Option(metavar="FILE.csv", help="CSV, TSV or Parquet.")] = "",
    k: Annotated[int, typer.Option("--k", min=1, max=10_000, help="Items per user.")] = 10,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Include items that the user has already seen.")
    ] = False,
    version: Version = None,
) -> None:
    """Write the top k items for every known user, or for each row of a file."""
    rows, beam_args = _split_beam_args(arguments or [])
    if rows[1:]:
        raise UserError(f"unexpected argument {rows[1]!r}. Put a glob in quotes")
    if not output:
        raise UserError("name a file for the recommendations with --output")
    api.recommend(config, next(iter(rows), None), k, output, include_seen, version, beam_args)


@with_config
def compare(
    config: Config,
    models: Annotated[str, typer.Option(help="Comma-separated model names.")] = "fm,fwfm,deepfm",
) -> None:
    """Train several models and the linear baseline, and pick by validation."""
    names = [name.strip().lower() for name in models.split(",")]
    for name in names:
        variant(config, name)  # reject an unknown name before the slow imports
    from pipeline.runs.layout import RunFolder

    table = api.compare(config, names)
    console.print()
    show(table)
    picked = RunFolder.of(variant(config, table["model"][0])).copy_of("config.yaml")
    console.print(f"\nNext: use {picked} with xfm tune, predict or update", soft_wrap=True)


@with_config
def tune(
    config: Config,
    trials: Annotated[int, typer.Option(min=1, help="Total trials, including earlier ones.")] = 30,
    keep_model: Annotated[
        bool, typer.Option("--keep-model", help="Do not try other models or feature crosses.")
    ] = False,
) -> None:
    """Tune hyperparameters on the validation rows, and write the best config."""
    api.tune(config, trials, keep_model)


@with_config
def serve(
    config: Config,
    public: Annotated[
        bool,
        typer.Option("--public", help="Listen on every interface, with no authentication."),
    ] = False,
    builtin: Annotated[
        bool, typer.Option("--builtin", help="Use the built-in server instead of TF Serving.")
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The REST port.")] = 8501,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port.")] = 8500,
) -> None:
    """Start TF Serving, from PATH or with Docker, or else the built-in server."""
    from pipeline.server import launch

    launch.serve(config, public, builtin, (port, grpc_port))


@with_config
def route(config: Config, stable: int | None = None, canary: int | None = None) -> None:
    """Point the server's stable and canary labels at versions."""
    moves = {"stable": stable, "canary": canary}
    commands.route(config, {label: number for label, number in moves.items() if number is not None})


@with_config
def status(
    config: Config,
    as_json: Annotated[bool, typer.Option("--json", help="Print all details as JSON.")] = False,
) -> None:
    """List the run's versions, and say which is served."""
    from pipeline.runs.status import show_status

    results = commands.status(config)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        show_status(results, config)


@with_config
def rollback(
    config: Config,
    to: Annotated[int | None, typer.Option(min=1, help="Default: the previous version.")] = None,
) -> None:
    """Serve an earlier version. The next update builds on it."""
    commands.rollback(config, to)


@with_config
def prune(
    config: Config,
    keep: Annotated[int, typer.Option(min=0, help="Number of recent versions to keep.")],
) -> None:
    """Delete old checkpoints, records and exports, except served or labelled versions."""
    commands.prune(config, keep)


def main() -> None:
    process.configure_process()
    try:
        app()
    except (UserError, OSError, MemoryError) as error:
        if process.debugging():
            raise
        hint = "out of memory. Lower model.dim or train.batch_size, or the max_ids of fields"
        reason = f"{hint} {error}".strip() if isinstance(error, MemoryError) else error
        print(f"xfm: {reason}", file=sys.stderr)
        sys.exit(130 if isinstance(error, Interrupted) else 1)
