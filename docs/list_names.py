"""Rewrites api.md from the public names, their docstrings and parameters.toml. Run it after changing one."""

import importlib
import inspect
import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MEANINGS = tomllib.loads(PAGE.with_name("parameters.toml").read_text(encoding="utf-8"))
MODULES = ["sparsum", *(f"sparsum.{name}" for name in ("io", "mesh", "plot", "linalg", "nn", "distributed"))]
# Users get these from functions, and do not construct them.
NOT_CONSTRUCTED = {"Plan", "DCSR_matrix", "DCSC_matrix", "DNDarray"}
# Classes that users meet only as results.
UNNAMED = {"Factorization", "IncompleteFactors", "Multigrid"}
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


def meanings(name, item):
    """What is written of each parameter: the docstring's `Args:`, and otherwise the line in parameters.toml."""
    found = {}
    for patterns, table in MEANINGS.items():
        if any(fnmatchcase(name, f"sparsum.{pattern}") for pattern in patterns.split()):
            found |= table
    section = (inspect.getdoc(item) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    for names, text in re.findall(r"^    \**(\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.MULTILINE):
        found |= dict.fromkeys(names.split(", "), " ".join(text.split()))
    return found


def parameters(name, item, indent=""):
    """A line for each."""
    known = meanings(name, item)
    names = [each for each in inspect.signature(item).parameters if each != "self"] if callable(item) else []
    if missing := [each for each in names if each not in known]:
        raise LookupError(f"{name} leaves {missing} unexplained: add them to its docstring's Args")
    return [f"{indent}- `{each}`: {known[each]}" for each in names]


def member_lines(name, item):
    lines, bare = [], []
    for spelling, member in members(item).items():
        explained = parameters(name + spelling.partition("(")[0], member, "  ")
        if summary(member) or explained:
            lines += [f"- `{spelling}` {summary(member)}".rstrip(), *explained]
        else:
            bare.append(f"`{spelling}`")
    return lines + [f"- {', '.join(bare)}"] * bool(bare)


def page():
    blocks, owners = [HEAD.rstrip()], {}
    for module in MODULES:
        blocks.append(f"## {module}")
        for name, arguments, item in exports(module):
            blocks += [f"### {name}", f"`{name}{arguments}`" * bool(arguments), summary(item)]
            if arguments:
                blocks.append("\n".join(parameters(f"{module}.{name}", item)))
            if spelled := tuple(members(item)):
                first = owners.setdefault(spelled, name)
                own = ["Its result's members:" if inspect.isroutine(item) else "Members:"]
                own.append("\n".join(member_lines(f"{module}.{name}", item)))
                blocks += own if first == name else [f"It has the members of `{first}`."]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
