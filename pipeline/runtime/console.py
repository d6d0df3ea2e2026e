"""What the user sees. Users' text is printed as it is, never read as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

console = Console(markup=False, highlight=False, emoji=False)


def say(stage: str, message: str) -> None:
    console.print(Text.assemble((f"{stage:<11}", "bold cyan"), message), soft_wrap=True)


@contextmanager
def quiet(silent: bool = True) -> Iterator[None]:
    before, console.quiet = console.quiet, console.quiet or silent
    try:
        yield
    finally:
        console.quiet = before


def show(frame: "pd.DataFrame") -> None:
    table = Table(box=None, header_style="bold")
    for name, column in frame.items():
        table.add_column(
            str(name), justify="right" if column.dtype.kind in "fi" else "left", overflow="fold"
        )
    for row in frame.itertuples(index=False):
        table.add_row(*map(cell, row))
    wide = Console(markup=False, highlight=False, emoji=False, quiet=console.quiet, width=1000)
    (console if console.is_terminal else wide).print(table)


def cell(value: object) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:.4f}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


def size(count: float) -> str:
    units = ["B", "kB", "MB", "GB", "TB"]
    while count >= 1000 and len(units) > 1:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar with rows/s, on a terminal only. Yields a function that counts rows."""

    class Speed(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed or 0:,.0f} rows/s")

    columns = ["{task.description}", progress.BarColumn(), Speed(), progress.TimeRemainingColumn()]
    hidden = console.quiet or not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:  # type: ignore[arg-type]
        task = bar.add_task(description, total=total)
        yield lambda rows: bar.advance(task, rows)
