"""Before any optimiser steps, the state of a sparse Parameter moves to the pattern that the Parameter now has."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from sparsum._ops.hooks.autograd import on_pattern_of
from sparsum._pattern.combine import is_equal
from sparsum._tensor import SparseTensor, eager_only
from sparsum._torch import own_parameters

# Each sparse weight that a module has given up for another object, with that module and the weight's name there.
_replaced = WeakIdKeyDictionary()


def note_replaced(old: Tensor, module: Module, name: str) -> None:
    _replaced[old] = weakref.ref(module), name


def _note_registration(module: Module, name: str, new: Tensor) -> None:
    if isinstance(old := own_parameters(module).get(name), SparseTensor):
        note_replaced(old, module, name)
    if isinstance(new, SparseTensor):
        _replaced.pop(new, None)


def _check_none_replaced(parameters: list[Tensor]) -> None:
    held = set(map(id, parameters))
    for old, (reference, name) in list(_replaced.items()):
        if id(old) in held and (module := reference()) is not None:
            new = own_parameters(module).get(name)
            if new is not None and new.requires_grad and id(new) not in held:
                raise RuntimeError(
                    f"the sparse weight {type(module).__name__}.{name} was replaced, by assignment or by loading with "
                    "assign=True, and this optimizer still holds the old one: make the optimizer afterwards"
                )


def _move_state(parameter: SparseTensor, state: dict[str, Any]) -> None:
    """An entry that is new takes the state's fill, which is where the optimiser starts an element."""
    pattern = parameter._pattern
    for name, value in state.items():
        own = value._pattern if isinstance(value, SparseTensor) else pattern
        if not pattern.is_same(own) and own.shape == pattern.shape and not is_equal(own.to(pattern.device), pattern):
            state[name] = on_pattern_of(parameter, value.to(pattern.device))


def _check_history(parameters: list[Tensor], state: dict[str, Any]) -> None:
    """LBFGS keeps vectors over all parameters at once, whose curvature holds for those entries alone."""
    if isinstance(gradient := state.get("prev_flat_grad"), SparseTensor):
        parts = [torch.view_as_real(p.detach()) if p.is_complex() else p.detach() for p in parameters]
        flat: Any = torch.cat([torch.zeros_like(part).reshape(-1) for part in parts])
        if not is_equal(flat._pattern, gradient._pattern):
            raise RuntimeError("LBFGS's history belongs to another pattern of a sparse Parameter: make a new optimizer")


@eager_only
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if _replaced:
        _check_none_replaced(parameters)
    sparse = [parameter for parameter in parameters if isinstance(parameter, SparseTensor)]
    if sparse and isinstance(optimizer, torch.optim.Muon):
        raise NotImplementedError(
            "Muon's update fills in a sparse Parameter's unstored positions: give it to another optimizer"
        )
    if sparse and isinstance(optimizer, torch.optim.LBFGS):
        return _check_history(parameters, optimizer.state.get(parameters[0], {}))
    for parameter in sparse:
        _move_state(parameter, optimizer.state.get(parameter, {}))


register_optimizer_step_pre_hook(_before_step)
register_module_parameter_registration_hook(_note_registration)
