"""Read raw data files into Arrow tables, and record every row that cannot be read."""

from pipeline.reading.block import Block, Column
from pipeline.reading.formats import format_of
from pipeline.reading.sources import Chunk, block_readers, read_files, split_file

__all__ = ["Block", "Chunk", "Column", "block_readers", "format_of", "read_files", "split_file"]
