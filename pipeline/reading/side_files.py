"""Read the `.query`, `.group` and `.weight` side files of LightGBM and XGBoost."""

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.reading.block import FILE_WEIGHT, Block
from pipeline.reading.dictionaries import dictionary_array
from pipeline.reading.formats import start_of
from pipeline.runtime import files, listing


class SideFiles:
    """Supplies side file columns for the blocks of one data file, which must come in order."""

    def __init__(self, path: str) -> None:
        self.path, self.paths = path, listing.side_files(path)
        self.rows_read = 0
        numbers = {column: _numbers(side) for column, side in self.paths.items()}
        self.columns: dict[str, pa.Array] = {}
        if (sizes := numbers.get("qid")) is not None:
            if not ((sizes >= 0) & (sizes % 1 == 0)).all() or sizes.sum() > 2**31:
                raise UserError(f"{self.paths['qid']} must hold the number of rows in each query")
            # Every file numbers its queries from 1, so a suffix keeps them distinct across files.
            suffix = files.digest(start_of(path).hex())[:6]
            names = pa.array(
                [f"{number + 1}-{suffix}" for number in range(len(sizes))], pa.string()
            )
            self.columns["qid"] = dictionary_array(
                names, np.arange(len(sizes)).repeat(sizes.astype(int))
            )
        if (weights := numbers.get(FILE_WEIGHT)) is not None:
            per_query = sizes is not None and len(weights) == len(sizes)
            by_row = weights[self.columns["qid"].indices] if per_query else weights
            self.columns[FILE_WEIGHT] = pa.array(by_row)

    def columns_for(self, block: Block) -> dict[str, pa.Array]:
        """Return the side columns of the next block. Rejected rows have side file entries too."""
        row_indices = self.rows_read + np.arange(len(block.lines))
        row_indices += np.searchsorted(np.setdiff1d(list(block.rejects), block.lines), block.lines)
        self.rows_read += len(block)
        self.check(at_end=False)
        return {name: cells.take(row_indices) for name, cells in self.columns.items()}

    def check(self, at_end: bool) -> None:
        """Raise if a side file has too few rows or, once the whole data file is read, too many."""
        for name, cells in self.columns.items():
            if len(cells) < self.rows_read or (at_end and len(cells) > self.rows_read):
                raise UserError(
                    f"{self.paths[name]} is for {len(cells):,} rows, and {self.path} has "
                    f"{'' if at_end else 'at least '}{self.rows_read:,}"
                )


def _numbers(path: str) -> np.ndarray:
    try:
        return np.array(files.read_bytes(path).decode("utf-8-sig").split(), float)
    except ValueError:
        raise UserError(f"{path} must hold one number on each line") from None
