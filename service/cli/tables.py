"""Tables on the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Print a table whose first `labels` columns are text, and the rest numbers.

    No cell is wrapped, cut, or read as markup.
    """
    columns = (Column(header, justify="left" if index < labels else "right") for index, header in enumerate(headers))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=240).print(title, table, sep="\n")
