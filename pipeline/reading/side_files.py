"""The `.query`, `.group` and `.weight` files that LightGBM and XGBoost keep beside their data."""

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.reading.block import OWN_WEIGHT, Block
from pipeline.reading.dictionaries import coded
from pipeline.reading.formats import start_of
from pipeline.runtime import files, listing


class SideFiles:
    """Gives their columns to the blocks of one file, which must come in order."""

    def __init__(self, path: str) -> None:
        self.path, self.paths, self.done = path, listing.side_files(path), 0
        numbers = {column: _numbers(side) for column, side in self.paths.items()}
        self.columns: dict[str, pa.Array] = {}
        if (sizes := numbers.get("qid")) is not None:
            if not ((sizes >= 0) & (sizes % 1 == 0)).all() or sizes.sum() > 2**31:
                raise UserError(f"{self.paths['qid']} must hold each list's number of rows")
            # Each file numbers its lists from 1, and they must not be taken for another's.
            mark = files.digest(start_of(path).hex())[:6]
            names = pa.array([f"{number + 1}-{mark}" for number in range(len(sizes))], pa.string())
            self.columns["qid"] = coded(names, np.arange(len(sizes)).repeat(sizes.astype(int)))
        if (weights := numbers.get(OWN_WEIGHT)) is not None:
            for_lists = sizes is not None and len(weights) == len(sizes)
            by_row = weights[self.columns["qid"].indices] if for_lists else weights
            self.columns[OWN_WEIGHT] = pa.array(by_row)

    def columns_for(self, block: Block) -> dict[str, pa.Array]:
        """A bad row has its place in them too."""
        picks = self.done + np.arange(len(block.lines))
        picks += np.searchsorted(np.setdiff1d(list(block.rejects), block.lines), block.lines)
        self.done += len(block)
        self.check(whole=False)
        return {name: cells.take(picks) for name, cells in self.columns.items()}

    def check(self, whole: bool) -> None:
        for name, cells in self.columns.items():
            if len(cells) < self.done or (whole and len(cells) > self.done):
                raise UserError(
                    f"{self.paths[name]} is for {len(cells):,} rows, and {self.path} has "
                    f"{'' if whole else 'at least '}{self.done:,}"
                )


def _numbers(path: str) -> np.ndarray:
    try:
        return np.array(files.read_bytes(path).decode("utf-8-sig").split(), float)
    except ValueError:
        raise UserError(f"{path} must hold one number on each line") from None
