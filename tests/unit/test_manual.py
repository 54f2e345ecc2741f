"""The API reference is whole and current, and what the manual points to exists."""

import dataclasses
import re
from urllib.parse import urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from docs import build_api
from testbed.cluster import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
FOLDERS = ("ray_resilience", "tests", "testbed", "release_tests", "examples", "docs", r"\.ci")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_reference_is_whole_and_current():
    reference = build_api.Reference()
    page = reference.page()
    assert reference.gaps == []
    assert build_api.PAGE.read_text() == page, "Run: make api"


def test_each_kind_of_gap_is_found():
    @dataclasses.dataclass
    class Thing:
        size: int

        def grow(self, by: int) -> int:
            """Grow.

            Args:
                to: The new size.

            Raises:
                SizeError: It is too large.
            """

    class SizeError(Exception):
        """It is too large."""

    command = click.Command("grow", params=[click.Argument(["thing"]), click.Option(["--by"])])
    reference = build_api.Reference()
    list(reference.api("Thing", Thing))
    list(reference.error(SizeError))
    list(reference.command(click.Context(command, info_name="grow")))
    assert reference.gaps == [
        "Thing has no docstring",
        "Thing does not describe size",
        "Thing.grow raises SizeError, no public error",
        "Thing.grow does not describe by",
        "Thing.grow describes to, which it does not take",
        "Thing.grow does not say what it returns",
        "SizeError needs a paragraph on when it is raised, and one on what to do",
        "grow has no help",
        "grow does not describe thing",
        "grow does not describe --by",
    ]


def tokens_of(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_in(page):
    return [token.content for token in tokens_of(page) if token.type in ("code_inline", "fence")]


def anchors_of(page):
    """As GitHub makes them."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@each_page
def test_every_relative_link_leads_somewhere(page):
    def is_broken(link):
        target = page.parent / link.path if link.path else page
        return not target.exists() or (link.fragment and link.fragment not in anchors_of(target))

    links = [urlsplit(token.attrs[key]) for token in tokens_of(page) for key in ("href", "src") if key in token.attrs]
    assert [link.geturl() for link in links if not link.scheme and is_broken(link)] == []


@each_page
def test_every_make_target_and_path_exists(page):
    code = "\n".join(code_in(page))
    targets = re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), re.M)
    assert [name for name in re.findall(r"^make ([a-z][\w-]*)", code, re.M) if name not in targets] == []
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./*-]*", code)
    assert [path for path in paths if not any(REPOSITORY.glob(path.rstrip("./")))] == []
