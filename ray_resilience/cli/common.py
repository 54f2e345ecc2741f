"""What the commands share: opening a run, and printing."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import pyarrow.fs
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ray_resilience.errors import ResilienceError
from ray_resilience.storage import Store

_PATIENCE_S = 20.0

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


class CannotRun(click.ClickException):
    """Exits with 2, since 1 means that the command ran and found a fault."""

    exit_code = 2


def resolve(place: str) -> tuple[pyarrow.fs.FileSystem, str]:
    if "://" not in place:
        return pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(place))
    try:
        filesystem, root = pyarrow.fs.FileSystem.from_uri(place)
    except (OSError, ValueError) as error:
        raise CannotRun(f"Cannot open {place}: {error}") from error
    return filesystem, root.rstrip("/")


@contextlib.contextmanager
def opened(run: str) -> Iterator[Store]:
    """Open a path or URI for reading."""
    filesystem, root = resolve(run)
    try:
        if filesystem.get_file_info(root).type != pyarrow.fs.FileType.Directory:
            raise CannotRun(f"{run} is not a folder. Give the run's storage_path followed by its name.")
    except (OSError, ValueError) as error:
        raise CannotRun(f"Cannot open {run}: {error}") from error
    try:
        yield Store(filesystem, root, _PATIENCE_S)
    except ResilienceError as error:
        raise CannotRun(str(error)) from error


def print_json(content: Any) -> None:
    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    click.echo(json.dumps(strict(content), indent=1))


def printable(text: str) -> str:
    """Stored text must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], styles: dict[str, str] | None = None) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell), style=(styles or {}).get(cell, "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
