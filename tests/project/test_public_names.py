"""What a release has exported can never be withdrawn, so every change to it must be deliberate."""

import importlib
import pkgutil
import runpy

import pytest
from places import ROOT

import sparsum

LISTING = runpy.run_path(str(ROOT / "docs" / "list_names.py"))


def test_names_and_signatures_are_pinned():
    """Add a line for a new name. Change one only so that every call that worked still does."""
    pinned = (ROOT / "tests" / "data" / "public_names.txt").read_text(encoding="utf-8").splitlines()
    assert LISTING["spellings"]() == set(pinned)


@pytest.mark.parametrize("name", LISTING["MODULES"])
def test_nothing_else_looks_public(name):
    module = importlib.import_module(name)
    visible = {*dir(module), *(child.name for child in pkgutil.iter_modules(module.__path__))}
    apart = {"distributed"} if module is sparsum else set()
    assert {name for name in visible if not name.startswith("_")} == {*module.__all__, *apart}


def test_the_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == LISTING["page"]()
