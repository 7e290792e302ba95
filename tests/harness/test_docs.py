"""The manual's own links, the changelog and the lock."""

import re
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.command import ROOT
from vrepro import __version__
from vrepro.builds.requirements import name_of, pins_in

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_changelog_starts_with_this_version():
    first = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert first == __version__ == metadata.version("vrepro")


def test_the_lock_meets_every_dependency_and_names_no_index():
    lock = (ROOT / "constraints.txt").read_text()
    pins = pins_in(lock)
    for wanted in map(Requirement, metadata.requires("vrepro")):
        assert wanted.specifier.contains(pins[name_of(wanted)]), "run `make lock`"
    assert "://" not in lock
