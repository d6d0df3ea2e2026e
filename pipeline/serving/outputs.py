"""Writing scores to a file, from this process or from a Beam job."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from pipeline.errors import UserError
from pipeline.reading import Chunk
from pipeline.reading.formats import format_by_extension
from pipeline.reading.spelling import DECIMAL
from pipeline.runtime import files, listing
from pipeline.runtime.console import console, show
from pipeline.serving.batch import Scorer


def predict_file(
    scorer: Scorer, source: str, output: str, beam_args: Sequence[str] = ()
) -> tuple[int, int]:
    """Returns how many rows there were, and how many could not be read."""
    if format_by_extension(output) not in ("csv", "parquet", None):
        raise UserError(f"cannot write {output}: scores go to .csv, .tsv or .parquet")
    data, inputs = scorer.data, listing.expand([source])
    tables = (path for table in data.tables.values() for path in table.path)
    for pattern in (*tables, *data.train, *(data.validation or ()), *(data.test or ())):
        with suppress(UserError):
            inputs += listing.expand([pattern])
    if files.absolute(output) in inputs:
        raise UserError(f"{output} is an input. Choose another output")
    scorer.check_keys(source)
    scored = (
        _scored_by_beam(scorer, source, output, beam_args)
        if beam_args
        else scorer.score_all(scorer.chunks(source))
    )
    counts = [0, 0]
    examples: list[str] = []

    def counted() -> Iterator[pa.Table]:
        for table in scored:
            errors = table["error"].drop_null()
            counts[0], counts[1] = counts[0] + len(table), counts[1] + len(errors)
            examples.extend(errors[: 1 - len(examples)].to_pylist())
            yield table
        if counts[0] == counts[1]:
            unreadable = examples and f"no row of {source} can be read: {examples[0]}"
            raise UserError(unreadable or f"{source} has no rows")

    write_tables(counted(), output)
    return counts[0], counts[1]


def write_tables(tables: Iterable[pa.Table], path: str) -> None:
    """Parquet if the name says so, and otherwise CSV."""
    remaining, is_parquet = iter(tables), format_by_extension(path) == "parquet"
    first = next(remaining)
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
                writer.write_table(table if is_parquet else _inert(table))


def _inert(table: pa.Table) -> pa.Table:
    """A spreadsheet would run a cell such as `=1+1`. A leading apostrophe keeps it text."""
    for index, column in enumerate(table.columns):
        if column.type in (pa.string(), pa.large_string()):
            formula = pc.match_substring_regex(column, r"^[-=+@\t\r]")
            formula = pc.and_not(formula, pc.match_substring_regex(column, f"^{DECIMAL}$"))
            marked = pc.if_else(formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
            table = table.set_column(index, table.column_names[index], marked)
    return table


def _score_chunk(numbered: tuple[int, Chunk], scorer: Scorer, folder: str) -> None:
    number, chunk = numbered
    for part, block in enumerate(scorer.read(chunk)):
        write_tables([scorer.score(block)], f"{folder}/{number:09}-{part:06}.parquet")


def _scored_by_beam(
    scorer: Scorer, source: str, output: str, beam_args: Sequence[str]
) -> Iterator[pa.Table]:
    import apache_beam as beam

    from pipeline.runtime.beam import run_beam

    folder = files.aside(output)
    try:
        chunks = beam.Create(list(enumerate(scorer.chunks(source, scan=True))))
        run_beam(chunks | "Score" >> beam.Map(_score_chunk, scorer, folder), beam_args)
        for name in files.children(folder):
            if not name.startswith("."):
                yield pq.read_table(files.open_file(f"{folder}/{name}"))
    finally:
        files.remove(folder)


def show_explanations(scorer: Scorer, source: str, rows: int, top: int) -> None:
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
