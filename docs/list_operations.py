"""Rewrites the table in operations.md from the dispatch table. Run it after adding an operation."""

import inspect
import sys
from pathlib import Path

import torch

import sparsum  # noqa: F401  Importing it fills the table.
from sparsum._tensor.dispatch import FUNCTIONS, original

PAGE = Path(__file__).with_name("operations.md")
HEADER = "| Namespace | Names |\n|---|---|\n"
NAMESPACES = ["torch.nn.functional", "torch.linalg", "torch.sparse", "torch.special", "torch.nn.init", "torch.autograd"]


def supported(owner):
    found = set()
    for name in dir(owner):
        member = original(name) if owner is torch else inspect.getattr_static(owner, name, None)
        member = member.__get__ if inspect.isdatadescriptor(member) else member
        if not name.startswith("_") and callable(member) and member in FUNCTIONS:
            found.add(name)
    return found


def row(title, names):
    plain = sorted(name for name in names if not (name.endswith("_") and name[:-1] in names))
    return f"| {title} | {', '.join(f'`{name}`' + '†' * (f'{name}_' in names) for name in plain)} |\n"


def table():
    functions, methods = supported(torch), supported(torch.Tensor)
    both = {name for name in functions | methods if name.rstrip("_") in functions & methods}
    rows = {"`torch` and `Tensor`": both, "`torch`": functions - both, "`Tensor`": methods - both}
    rows |= {f"`{name}`": supported(sys.modules[name]) for name in NAMESPACES}
    return HEADER + "".join(row(*item) for item in rows.items())


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + table(), encoding="utf-8")
