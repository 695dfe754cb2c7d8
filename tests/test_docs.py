"""The manual's examples run. A page's `python` blocks share one namespace; `py` blocks are only excerpts."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the table lists torch 2.13's names")
def test_the_table_of_operations_is_current():
    table = runpy.run_path(str(ROOT / "docs" / "list_operations.py"))["table"]()
    assert "`addmm`†" in table
    assert (ROOT / "docs" / "operations.md").read_text(encoding="utf-8").endswith(table)
