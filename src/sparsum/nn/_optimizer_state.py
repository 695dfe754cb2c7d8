"""An optimiser's state for a layer's plain values follows the entries when the layer's pattern changes.

The state is plain vectors, which do not say what they are ordered by. After each step that is noted twice: beside each
vector, so that it can be moved, and as checksums in the parameter group, which reach checkpoints and copies.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sparsum._autograd.moves import gather
from sparsum._pattern import Pattern
from sparsum._pattern.combine import locate
from sparsum._tensor import SparseTensor, eager_only
from sparsum._torch import version_of

# Optimiser state that does not start at zero (Adagrad's, Rprop's), and the option that it starts at.
STARTS_AT = {"sum": "initial_accumulator_value", "step_size": "lr"}
CHECKSUMS = "sparsum_patterns"
Group = dict[str, Any]


class Layer(Protocol):
    values: torch.nn.Parameter
    _mask: SparseTensor
    _checksum: int


class _Order(NamedTuple):
    pattern: Pattern
    checksum: int
    # A vector that someone else has written to since may be in any order.
    version: int
    # Drops this record when the vector dies, and so before its id is reused.
    watcher: weakref.ref[Tensor]


# These are plain dicts, by id, because every step of every optimiser reads them.
# Layers, by their values. A weak reference to a Parameter would stop torch from swapping it.
_layers: dict[int, weakref.ref[Layer]] = {}
_orders: dict[int, _Order] = {}
_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _dropped_with(owner: Any, table: dict[int, Any], key: int) -> weakref.ref[Any]:
    return weakref.ref(owner, lambda _: table.pop(key, None))


def watch(layer: Layer) -> None:
    _layers[id(layer.values)] = _dropped_with(layer, _layers, id(layer.values))


def moved(per_entry: Tensor, old: Pattern, new: Pattern, start: float = 0) -> Tensor:
    """A vector in the order of `old`, in the order of `new`. Entries that `old` lacks get `start`."""
    source = locate(new.to(per_entry.device), old.to(per_entry.device))
    return gather(per_entry.detach(), source, distinct=True, fill=start)


def _groups(optimizer: Optimizer) -> Iterator[tuple[Group, list[Layer]]]:
    for group in optimizer.param_groups if _layers else ():
        found = [(p, reference()) for p in group["params"] if (reference := _layers.get(id(p)))]
        layers = [layer for p, layer in found if layer is not None and layer.values is p]
        if layers:
            yield group, layers


def _vectors(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and value.dim() == 1}


def _version(vector: Tensor) -> int:
    return 0 if vector.is_inference() else version_of(vector)


def _followed(state: dict[str, Any], group: Group, layer: Layer) -> dict[str, Tensor] | None:
    """The vectors that must change to fit the layer's pattern, or None if their order is unknown."""
    pattern, changed = layer._mask._pattern, {}
    for name, vector in _vectors(state).items():
        order = _orders.get(id(vector))
        if order is not None and order.version != _version(vector):
            order = None
        if order is not None and order.checksum == layer._checksum:
            continue
        fits = layer._checksum in group[CHECKSUMS] if CHECKSUMS in group else len(vector) == pattern.nnz
        start = float(group.get(STARTS_AT.get(name, ""), 0))
        if order is not None:
            changed[name] = moved(vector, order.pattern, pattern, start)
        elif name == "sum" and state.get("step") == 0:  # Adagrad makes its state before the first step.
            changed[name] = vector.new_full((pattern.nnz,), start)
        elif not fits:
            return None
    return changed


def _follow(optimizer: Optimizer) -> bool:
    """Move all the state to its layers' patterns, or none of it if that cannot be done."""
    changes = []
    for group, layers in _groups(optimizer):
        if isinstance(optimizer, torch.optim.LBFGS):  # It keeps one history for all parameters.
            checksums = [layer._checksum for layer in layers]
            return not any(optimizer.state.values()) or list(group.get(CHECKSUMS, checksums)) == checksums
        for layer in layers:
            state = optimizer.state.get(layer.values, {})
            if (changed := _followed(state, group, layer)) is None:
                return False
            if changed:
                changes.append((state, changed))
    for state, changed in changes:
        state.update(changed)
    if changes:
        note_orders(optimizer)
    return True


@eager_only
def follow(optimizer: Optimizer, args: Any = None, kwargs: Any = None) -> None:
    if not _follow(optimizer):
        raise RuntimeError(
            "the optimizer's state belongs to another pattern than its SparseLinear has, and cannot be moved: load the "
            "model and the optimizer from one checkpoint, pass the optimizer to set_weight, or make a new optimizer"
        )


def _before_saving(optimizer: Optimizer) -> None:
    _follow(optimizer)


@eager_only
def note_orders(optimizer: Optimizer, args: Any = None, kwargs: Any = None) -> None:
    """Record that the state is in the order of the layers' present patterns."""
    for group, layers in _groups(optimizer):
        group[CHECKSUMS] = tuple(layer._checksum for layer in layers)
        for layer in layers:
            pattern = layer._mask._pattern
            for vector in _vectors(optimizer.state.get(layer.values, {})).values():
                if vector.numel() == pattern.nnz:
                    watcher = _dropped_with(vector, _orders, id(vector))
                    _orders[id(vector)] = _Order(pattern, layer._checksum, _version(vector), watcher)
        if optimizer not in _hooked:
            _hooked.add(optimizer)
            optimizer.register_state_dict_pre_hook(_before_saving)


register_optimizer_step_pre_hook(follow)
register_optimizer_step_post_hook(note_orders)
