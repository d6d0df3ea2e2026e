"""Console output. Text is printed literally, never interpreted as Rich markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

UNWRAPPED_WIDTH = 1000  # tables sent to a file or a pipe should not wrap

console = Console(markup=False, highlight=False, emoji=False)


def say(stage: str, message: str) -> None:
    """Print a progress message under the name of its pipeline stage."""
    console.print(Text.assemble((f"{stage:<11}", "bold cyan"), message), soft_wrap=True)


@contextmanager
def quiet(silent: bool = True) -> Iterator[None]:
    before, console.quiet = console.quiet, console.quiet or silent
    try:
        yield
    finally:
        console.quiet = before


def show(frame: "pd.DataFrame") -> None:
    """Print a DataFrame as a table."""
    table = Table(box=None, header_style="bold")
    for name, column in frame.items():
        table.add_column(
            str(name), justify="right" if column.dtype.kind in "fi" else "left", overflow="fold"
        )
    for row in frame.itertuples(index=False):
        table.add_row(*map(cell, row))
    wide = Console(
        markup=False, highlight=False, emoji=False, quiet=console.quiet, width=UNWRAPPED_WIDTH
    )
    (console if console.is_terminal else wide).print(table)


def cell(value: object) -> str:
    """Format a value for a table cell. None and NaN are blank."""
    if isinstance(value, float):
        return "" if value != value else f"{value:.4f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def size(count: float) -> str:
    """Format a number of bytes, as in `1.5 MB`."""
    units = ["B", "kB", "MB", "GB", "TB"]
    while count >= 1000 and len(units) > 1:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if on a terminal. Yields a function that advances it by some rows."""

    class Speed(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed or 0:,.0f} rows/s")

    columns = ["{task.description}", progress.BarColumn(), Speed(), progress.TimeRemainingColumn()]
    hidden = console.quiet or not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:  # type: ignore[arg-type]
        task = bar.add_task(description, total=total)
        yield lambda rows: bar.advance(task, rows)
