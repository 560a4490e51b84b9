"""What the commands print. Names from a checkpoint are always plain text, never markup."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_extract.disk import files
from jax_extract.engine.progress import printable
from jax_extract.engine.progress import tell as tell


def show_json(record: dict[str, Any]) -> None:
    """Prints one JSON object on stdout."""
    sys.stdout.write(files.to_json(record))


def show_facts(
    headline: str, good: bool, facts: list[tuple[str, str]], record: dict[str, Any] | None = None
) -> None:
    """Prints a headline and labelled facts. With a `record` for stdout, they go to stderr."""
    console = Console(stderr=record is not None)
    console.print(Text(printable(headline), style="bold green" if good else "bold red"))
    if console.is_terminal:
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
        table.add_column(style="bold", no_wrap=True)
        table.add_column(overflow="fold")
        for label, text in facts:
            table.add_row(Text(label), Text(printable(text)))
        console.print(table)
    else:  # Logs and pipes get whole lines, which can be searched.
        for label, text in facts:
            console.print(Text(f"  {label:<26} {printable(text)}"), soft_wrap=True)
    if record is not None:
        show_json(record)
