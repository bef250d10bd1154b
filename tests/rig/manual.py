"""Reads README.md and docs/ for the tests, and finds their samples, commands, links and headings."""

import functools
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
SHELLS = ("console", "sh")
_PLACE = re.compile(r"^( *)<<(\S+): (.+)>>$", re.MULTILINE)


class Sample(NamedTuple):
    page: str
    line: int
    language: str
    text: str


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def samples(pages=PAGES):
    return [
        Sample(page, token.map[0] + 1, token.info.strip(), token.content)
        for page in pages
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]


def python_sample(page, words):
    found = [sample for sample in samples([page]) if sample.language == "python" and words in sample.text]
    assert len(found) == 1, f"{page} has {len(found)} Python samples with {words!r}."
    return found[0]


def named_in(script):
    return [python_sample(page, words) for _, page, words in _PLACE.findall(textwrap.dedent(script))]


def fill(script):
    """Each line `<<PAGE: WORDS>>` becomes that page's Python sample with those words in it."""
    return _PLACE.sub(lambda at: textwrap.indent(python_sample(at[2], at[3]).text, at[1]), textwrap.dedent(script))


def commands(page):
    """The arguments of each `elastic-train` that a shell sample runs."""
    for sample in samples([page]):
        for line in sample.text.replace("\\\n", " ").splitlines() if sample.language in SHELLS else ():
            if sample.language == "sh" or line.startswith("$ "):
                for arguments in re.findall(r"(?:^|[$(;&|])\s*(?:\w+=\S* +)*(?:\S*/)?elastic-train ([^);&|>]*)", line):
                    yield shlex.split(arguments, comments=True)


def quoted(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    marked = [token.attrs.get("href") or token.attrs.get("src") for token in _inline(page)]
    html = "".join(token.content for token in [*_tokens(page), *_inline(page)] if token.type.startswith("html"))
    return [*filter(None, marked), *re.findall(r'(?:href|src|srcset)="([^"]+)"', html)]


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    tokens = _tokens(page)
    titles = [tokens[number + 1] for number, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(child.content for child in title.children) for title in titles]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}
