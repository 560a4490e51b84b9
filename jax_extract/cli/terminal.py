"""What the commands print. Names from a checkpoint are always plain text, never markup."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_extract.disk import files
from jax_extract.results.summary import printable


def tell(message: str) -> None:
    """One line on stderr."""
    print(printable(message), file=sys.stderr)


def show_json(value: dict[str, Any]) -> None:
    sys.stdout.write(files.to_json(value))


def show_facts(
    headline: str, good: bool, rows: list[tuple[str, str]], stderr: bool = False
) -> None:
    console = Console(stderr=stderr)
    console.print(Text(printable(headline), style="bold green" if good else "bold red"))
    if not console.is_terminal:  # Logs and pipes get whole lines, which can be searched.
        for label, text in rows:
            console.print(Text(f"  {label:<26} {printable(text)}"), soft_wrap=True)
        return
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(label), Text(printable(text)))
    console.print(table)
