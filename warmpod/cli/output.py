"""Print reports. Text from pods is never taken as markup."""

import datetime
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmpod.api.units import format_duration

# rich takes a millisecond for each row.
_MAX_WRAPPED = 200


def json(document: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(document)).decode())


def table(rows: Iterable[Sequence[str]], headings: Sequence[str] = (), whole: int = 1) -> None:
    """The first `whole` columns are never wrapped."""
    grid = Table(box=None, show_header=bool(headings), pad_edge=False)
    if len(rows := list(rows)) > _MAX_WRAPPED:
        _plain([headings, *rows] if headings else rows)
        return
    for index in range(len(headings or rows[0])):
        grid.add_column(headings[index] if headings else "", no_wrap=index < whole, overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    # A pipe has no width, and grep wants each row on one line.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _plain(rows: list[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


@contextmanager
def progress(what: str, has_bar: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Show progress if stderr is a terminal. Yields a function of bytes done and total bytes."""
    columns = [bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False)]
    if has_bar:
        columns += [bars.BarColumn(24), bars.DownloadColumn(True), bars.TransferSpeedColumn()]
    with bars.Progress(
        *columns,
        bars.TimeRemainingColumn() if has_bar else bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as shown:
        task = shown.add_task(what, total=None)
        yield lambda done, total: shown.update(task, completed=done, total=total)


def age(since: float, unknown: str) -> str:
    if not since:
        return unknown
    seconds = max(0, time.time() - since)
    return f"{seconds:.0f} s" if seconds < 10 else format_duration(seconds)


def timestamp(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
