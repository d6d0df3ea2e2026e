"""Write scores and recommendations to a file, locally or with a Beam job."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.reading import Chunk, chunking
from pipeline.reading.conversions import DECIMAL
from pipeline.reading.formats import format_by_extension
from pipeline.runtime import files, listing
from pipeline.runtime.console import console, show
from pipeline.serving.batch import Scorer
from pipeline.serving.recommending import Recommender

Work = Callable[[Any], Iterable[pa.Table]]


def check_output(data: DataConfig, source: str | None, output: str) -> None:
    """Reject an output that has an unsupported format or would overwrite an input."""
    if format_by_extension(output) not in ("csv", "parquet", None):
        raise UserError(f"cannot write {output}: scores go to .csv, .tsv or .parquet")
    tables = [path for table in data.tables.values() for path in table.path]
    inputs = listing.expand([source]) if source else []
    for pattern in (*tables, *data.train, *(data.validation or ()), *(data.test or ())):
        with suppress(UserError):
            inputs += listing.expand([pattern])
    if files.absolute(output) in inputs:
        raise UserError(f"{output} is an input. Choose another output")


def recommendations(
    recommender: Recommender, source: str | None, output: str | None, beam_args: Sequence[str]
) -> Iterator[pa.Table]:
    tasks = recommender.tasks(source)
    if beam_args and output:
        return _run_with_beam(recommender.run, tasks, output, beam_args)
    return (table for task in tasks for table in recommender.run(task))


def predict_file(
    scorer: Scorer, source: str, output: str, beam_args: Sequence[str] = ()
) -> tuple[int, int]:
    """Score `source` into `output`. Return the number of rows and of unreadable rows."""
    check_output(scorer.data, source, output)
    scorer.check_keys(source)
    scored = (
        _run_with_beam(scorer.score_chunk, list(scorer.chunks(source)), output, beam_args)
        if beam_args
        else scorer.score_all(scorer.chunks(source))
    )
    rows = bad_rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows, bad_rows
        first_error = None
        for table in scored:
            errors = table["error"].drop_null()
            if len(errors) and not bad_rows:
                first_error = errors[0].as_py()
            rows += len(table)
            bad_rows += len(errors)
            yield table
        if not rows:
            raise UserError(f"{source} has no rows")
        if bad_rows == rows:
            raise UserError(f"no row of {source} can be read: {first_error}")

    write_tables(counted(), output)
    return rows, bad_rows


def write_tables(tables: Iterable[pa.Table], path: str) -> None:
    """Stream tables to one Parquet, TSV or CSV file, according to its extension."""
    remaining = iter(tables)
    is_parquet = format_by_extension(path) == "parquet"
    if (first := next(remaining, None)) is None:
        raise UserError(f"there are no rows to write to {path}")
    options = pyarrow.csv.WriteOptions(delimiter="\t" if ".tsv" in path[-8:] else ",")
    with files.writing(path) as stream:
        writer = (
            pq.ParquetWriter(stream, first.schema)
            if is_parquet
            else pyarrow.csv.CSVWriter(stream, first.schema, write_options=options)
        )
        with writer:
            for table in chain([first], remaining):
                if table.column_names != first.column_names:
                    raise UserError("some input files have the key column and others do not")
                writer.write_table(table if is_parquet else _escape_formulas(table))


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Prevent CSV injection: prefix an apostrophe to cells such as `=1+1`."""
    for index, column in enumerate(table.columns):
        if column.type in (pa.string(), pa.large_string()):
            formula = pc.match_substring_regex(column, r"^[-=+@\t\r]")
            formula = pc.and_not(formula, pc.match_substring_regex(column, f"^{DECIMAL}$"))
            marked = pc.if_else(formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
            table = table.set_column(index, table.column_names[index], marked)
    return table


def _run_task(numbered: tuple[int, Any], work: Work, folder: str) -> list[str]:
    """Write a task's results as Parquet files in `folder`, and return their names."""
    names = []
    for table in work(numbered[1]):
        names.append(f"{uuid.uuid4().hex}.parquet")
        write_tables([table], f"{folder}/{names[-1]}")
    return names


def _run_with_beam(
    work: Work, tasks: list[Any], output: str, beam_args: Sequence[str]
) -> Iterator[pa.Table]:
    """Run the tasks on Beam workers and yield their results in order."""
    from pipeline.runtime.beam import beam_results

    def steps(flow: Any) -> Any:
        numbered = list(enumerate(tasks))
        are_files = all(isinstance(task, Chunk) for task in tasks)
        spread = (
            chunking.split_chunks(flow, [numbered]) if are_files else flow.spread(iter, numbered)
        )
        return flow.each(_run_task, spread, work, folder)

    folder = files.temporary_path(output)
    try:
        names = list(chain.from_iterable(beam_results(steps, folder, beam_args)))
        if missing := set(names) - set(files.children(folder)):
            raise UserError(
                f"{len(missing)} of {len(names)} parts did not arrive, so {output} was not "
                "written. Beam's workers must share its disk or object storage"
            )
        yield from (pq.read_table(files.open_file(f"{folder}/{name}")) for name in names)
    finally:
        files.remove(folder)


def show_explanations(scorer: Scorer, source: str, rows: int, top: int) -> None:
    """Print the `top` largest terms for each of the first `rows` rows."""
    block = scorer.first_rows(source, rows)
    explained = scorer.explain(block, block.lines.tolist()).groupby("row")
    for cells, (line, terms) in zip(block.table.to_pylist(), explained, strict=False):
        key = "".join(f" ({cell})" for name, cell in cells.items() if name.startswith("_key/"))
        score, total = terms[["score", "logit"]].iloc[0]
        console.print(f"\nline {line}{key}: score {score:.4f}; the shares add up to {total:.4f}")
        rest = pd.DataFrame(
            {"term": ["the rest"], "values": [""], "share": [terms["share"].iloc[top:].sum()]}
        )
        show(pd.concat([terms.iloc[:top], rest])[["term", "values", "share"]])
