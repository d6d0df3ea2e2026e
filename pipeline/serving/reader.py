"""Read files and DataFrames into the input tensors of an export."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

from pipeline.config import Config, DataConfig
from pipeline.config.inputs import Inputs
from pipeline.errors import UserError
from pipeline.features.schema import Schema, columns_of
from pipeline.reading import Block, Chunk, Column, block_readers, cells, split_file
from pipeline.reading.block import locate
from pipeline.reading.dictionaries import distinct_of
from pipeline.reading.formats import format_by_extension
from pipeline.reading.frames import as_array
from pipeline.reading.sources import absent_keys
from pipeline.runtime import listing
from pipeline.runtime.console import say
from pipeline.serving.exports import Export

MIN_ROWS_FOR_MISSING_KEY = 1000  # a smaller file may lack a key by chance


class Reader:
    """Reads the export's inputs (optionally of one `side`) and the key columns for the output."""

    def __init__(self, config: Config, export: Export, side: str | None = None) -> None:
        self.export, self.folder, self.about = export, export.folder, export.about
        self.choose_columns(config, export.schema, side)

    def choose_columns(self, config: Config, schema: Schema, side: str | None = None) -> None:
        self.data, self.fields = config.data, schema.settings
        self.inputs = Inputs(self.fields, self.about["keys"])
        self.kinds = self.inputs.side(side) if side else self.inputs.kinds
        # The config may have renamed a column since the export.
        current = Inputs(schema.with_columns(config.fields), self.about["keys"])
        sources = {
            name: current.kinds[current.of[field]].column for field, name in self.inputs.of.items()
        }
        self.columns = [replace(c, source=sources[c.name]) for c in columns_of(self.kinds)]
        self.keys: list[str] = []
        self.copy([self.data.key] if isinstance(self.data.key, str) else self.data.key or [])
        if self.data.group and (side or not config.task.predicts_label):
            self.copy([self.data.group])

    def copy(self, keys: Sequence[str]) -> None:
        """Also read these columns, to copy them to the output."""
        new = [key for key in dict.fromkeys(keys) if key not in self.keys]
        self.keys += new
        self.columns += [Column(f"_key/{key}", key, "text", optional=True) for key in new]

    def tensors(self, table: pa.Table) -> dict[str, tf.Tensor]:
        encoded = {name: distinct_of(table[name]) for name in self.kinds}
        return {
            name: tf.gather(self.kinds[name].as_input(values), indices.astype(np.int32))
            for name, (values, indices) in encoded.items()
        }

    def chunks(self, pattern: str) -> Iterator[Chunk]:
        for path in listing.expand([pattern]):
            data: DataConfig = self.data
            if format_by_extension(path):  # new rows need not come in the training logs' format
                data = data.model_copy(update={"format": None})
            yield from split_file(path, data, self.columns)

    def check_keys(self, pattern: str) -> None:
        """Report keys absent from a JSON file, which would otherwise be read as missing values."""
        for chunk in (chunk for chunk in self.chunks(pattern) if chunk.format == "jsonl"):
            absent, rows = absent_keys(chunk, self.columns)
            for column in (column for column in self.columns if column.source in absent):
                problem = f"no row of {chunk.path} has the key {column.source!r}"
                if rows >= MIN_ROWS_FOR_MISSING_KEY and column.name in self.about["usual"]:
                    raise UserError(
                        f"{problem}, which most training rows had. If that is intended, set it to "
                        "null in the first row"
                    )
                say("predict", f"{problem}, so it is scored as missing")

    def read(self, chunk: Chunk) -> Iterator[Block]:
        return filter(len, (read() for read in block_readers(chunk, self.data, self.columns)))

    def read_frame(self, frame: pd.DataFrame) -> Block:
        indices = locate(self.columns, [str(name) for name in frame.columns], "the DataFrame")
        arrays = {source: as_array(frame.iloc[:, index]) for source, index in indices.items()}
        return cells.typed(Block(pa.table(arrays), np.arange(len(frame))), self.columns, self.data)
