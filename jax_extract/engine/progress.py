"""A progress display on stderr."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(show: bool) -> Iterator[Callable[[str, int], None]]:
    """Yield `advance(stage, count)`. The bar pulses beside the stage and the queries so far."""
    console = Console(stderr=True)
    if not (show and console.is_terminal):
        yield lambda stage, count: None
        return
    columns = (
        TextColumn("{task.description:<14}"),
        BarColumn(),
        TextColumn("{task.completed:,.0f} queries"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda stage, count: bar.update(task, advance=count, description=stage)
