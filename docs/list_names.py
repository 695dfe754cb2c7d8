"""Rewrites api.md from the public names and their docstrings. Run it after changing one."""

import importlib
import inspect
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ["sparsum", *(f"sparsum.{name}" for name in ("io", "mesh", "plot", "linalg", "nn", "distributed"))]
# Users get these from functions, and do not construct them.
NOT_CONSTRUCTED = {"Plan", "DCSR_matrix", "DCSC_matrix", "DNDarray"}
# Classes that users meet only as results.
UNNAMED = {"Factorization"}
# torch.nn.Module's own hooks.
INHERITED = {"extra_repr"}
HEAD = """# API reference

These names and arguments keep working in every later release. A name that starts with `_` is private, and so is
any that is not listed here. [Operations](operations.md) lists the torch functions that take a `SparseTensor`.
`help()` shows each whole docstring.
"""


def signature(item):
    """Names, kinds and defaults, without annotations. Empty for what is not called."""
    if not callable(item):
        return ""
    parameters = inspect.signature(item).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def members(item):
    """The public members of a class, of an instance, or of what a function returns if that has no name of its own."""
    if inspect.isroutine(item):
        kind = item.__annotations__.get("return")
        if getattr(kind, "__name__", None) not in UNNAMED:
            return {}
    else:
        kind = item if inspect.isclass(item) else type(item)
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("sparsum")]
    found = {name: getattr(kind, name) for base in own for name in vars(base) if name == "__call__" or name[0] != "_"}
    return {f".{name}{signature(member)}": member for name, member in found.items() if name not in INHERITED}


def exports(module):
    """Each public name of a module, its arguments, and the object."""
    module = importlib.import_module(module)
    for name in module.__all__:
        if not inspect.ismodule(item := getattr(module, name)):
            yield name, "" if name in NOT_CONSTRUCTED else signature(item), item


def spellings():
    return {
        f"{module}.{name}{tail}"
        for module in MODULES
        for name, arguments, item in exports(module)
        for tail in (arguments, *members(item))
    }


def summary(item):
    text = "" if isinstance(item, str) else item.__doc__ or ""
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())


def page():
    lines, owners = [HEAD.rstrip()], {}
    for module in MODULES:
        lines.append(f"\n## {module}\n")
        for name, arguments, item in exports(module):
            lines.append(f"- `{name}{arguments}` {summary(item)}")
            notes = {spelling: summary(member) for spelling, member in members(item).items()}
            if notes and (first := owners.setdefault(tuple(notes), name)) != name:
                lines.append(f"  - The members of `{first}`")
                continue
            lines += [f"  - `{spelling}` {note}" for spelling, note in notes.items() if note]
            if bare := [f"`{spelling}`" for spelling, note in notes.items() if not note]:
                lines.append(f"  - {', '.join(bare)}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
