"""Rows of the failure table: one scenario runs with stock Ray and with the plugin, and says what it saw."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from release_tests.results import Check

_INCIDENTAL = (
    r"\[[^\]]*\.(cc|cpp|h):\d+\] ",
    r" on \S+ \[[\d.]+\]",
    r" of (the node of )?process \d+ on \S+",
    r" \(pid(\(s\))? [\d, ]+\)",
)


class Seen(NamedTuple):
    """``is_good`` is judged by the same rule on both sides. Only the plugin's side decides whether the row passes."""

    is_good: bool
    text: str


def side_by_side(scenario: Callable[[bool], dict[str, Seen]]) -> Iterator[Check]:
    """Run ``scenario(plugin)`` for each side. It returns what it saw of each failure, by title."""
    stock, ours = scenario(False), scenario(True)
    for title, seen in ours.items():
        yield Check(title, seen.is_good, seen.text, stock[title].text)


def gist(error: object, length: int = 110) -> str:
    """Return an error's first line, without what differs from machine to machine."""
    line = str(error).strip().partition("\n")[0]
    line = re.sub("|".join(_INCIDENTAL), "", line)
    line = re.sub(r"(?<![\w.])/(?!dev/shm)[\w./-]+", "...", line)
    return f'"{line if len(line) <= length else line[:length].rpartition(" ")[0] + " ..."}"'
