"""Each link in the manual leads to a file, and to a heading in it."""

import re

import pytest

from tests.kit import ROOT


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{e.name}" for e in sorted(ROOT.glob("docs/*.md")))]
)
def test_every_link_leads_somewhere(page):
    path = ROOT / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors_in(target), f"{file}#{anchor}"
