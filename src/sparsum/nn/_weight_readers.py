"""Finding the layers whose `weight` a module above them reads, from the bytecode of that module's methods.

Such code may hand the weight to a fused kernel, as MultiheadAttention does. A read that is missed here, as one through
`getattr`, gets a SparseTensor equal to the dense weight, which gives the right result or raises.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

HARMLESS = {"dtype", "device", "shape"}
# A method with one of these words in its name has run before a model is pruned.
SETUP_WORDS = {"init", "initialize", "reset"}
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Stands among attribute names for a read such as `self[0].weight`.
ANY_ITEM = "[]"


def _owners_in(code: CodeType) -> Iterator[str]:
    """Each `name` in `x.name.weight`. After a variable, an index or a call, any name in the code may be the owner."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and (inner := set(_owners_in(constant))):
            yield from inner | set(code.co_names) if ANY_ITEM in inner else inner
    if "weight" not in code.co_names:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if (step.opname, step.argval) != ("LOAD_ATTR", "weight"):
            continue
        if after.opname == "LOAD_ATTR" and after.argval in HARMLESS:
            continue
        if before.opname == "LOAD_ATTR":
            yield before.argval
        elif before.argval != "self":
            yield from (*code.co_names, ANY_ITEM)


def _owners_read_by(module_class: type) -> set[str]:
    owners: set[str] = set()
    for base in module_class.__mro__:
        for name, member in vars(base).items():
            method = member.fget if isinstance(member, property) else member
            if inspect.isfunction(method) and SETUP_WORDS.isdisjoint(name.split("_")):
                owners.update(_owners_in(getattr(inspect.unwrap(method), "__code__", method.__code__)))
    return owners


def layers_read_directly(model: nn.Module) -> set[nn.Module]:
    owners = {module_class: _owners_read_by(module_class) for module_class in set(map(type, model.modules()))}
    modules = dict(model.named_modules(remove_duplicate=False))
    read_above: dict[str, set[str]] = {}
    found = set()
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        names = read_above.get(parent, set())
        read_above[path] = (names | owners[type(module)]) - {ANY_ITEM}
        is_item = path and isinstance(modules[parent], CONTAINERS)
        if name in names or (is_item and (modules[parent] in found or ANY_ITEM in owners[type(modules[parent])])):
            found.add(module)
    return found
