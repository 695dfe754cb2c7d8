"""The manual's examples run. A page's `python` blocks share one namespace; `py` blocks are only excerpts."""

import re
import runpy

import pytest
import torch
from places import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_lie_in_the_repository(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (page.parent / file if file else page).resolve()
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    scripts = re.findall(r"python3? (\S+/\S+\.py)", text)
    assert [script for script in scripts if not (ROOT / script).exists()] == []
    assert "../shared" not in text


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the table lists torch 2.13's names")
def test_the_table_of_operations_is_current():
    table = runpy.run_path(str(ROOT / "docs" / "list_operations.py"))["table"]()
    assert "`addmm`†" in table
    assert (ROOT / "docs" / "operations.md").read_text(encoding="utf-8").endswith(table)
