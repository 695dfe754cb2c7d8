"""A dense result that dense torch would have made a view, such as a diagonal. It and its views refuse writes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sparsum._tensor.dispatch import METADATA
from sparsum._torch import eager_only, has_storage, is_alias, is_wrapped, on_the_wrapper, unwrapped, version_of

LOST_WRITE = (
    "this tensor is a copy where dense torch gives a view, so the write would not reach the original: "
    "assign to the original in one step (A[i, j] = v), or clone() this tensor first"
)
AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
# These are named like writes, and leave the elements as they are.
_KEEP_ELEMENTS = {
    Tensor.detach_,
    Tensor.share_memory_,
    Tensor.squeeze_,
    Tensor.unsqueeze_,
    Tensor.t_,
    Tensor.transpose_,
}
_ON_THE_OBJECT = METADATA | _KEEP_ELEMENTS | {Tensor.data.__set__}  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _writes_to_first_argument(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]  # An ATen operator's name ends in its overload's.
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _holds_copy(argument: Any) -> bool:
    return any(map(_holds_copy, argument)) if type(argument) in (tuple, list) else type(argument) is DenseCopy


def _unwrapped(argument: Any, copies: list[Tensor]) -> Any:
    """The argument with plain aliases in place of its copies, which are added to `copies`."""
    if type(argument) is DenseCopy:
        copies.append(readable(argument))
        return copies[-1]
    return type(argument)([_unwrapped(x, copies) for x in argument]) if type(argument) in (tuple, list) else argument


def _memory(tensor: Tensor) -> Tensor:
    while is_wrapped(tensor):
        tensor = unwrapped(tensor)
    return tensor


def _guarded(result: Any, copies: list[Tensor]) -> Any:
    """The result, with whatever shares a copy's memory closed to writes as well."""
    if type(result) is Tensor:
        memory = _memory(result)
        if has_storage(memory) and any(is_alias(memory, _memory(x)) for x in copies):
            result.__class__ = DenseCopy
    elif type(result) in (tuple, list):
        for item in result:
            _guarded(item, copies)
    elif type(result) is np.ndarray and isinstance(result.base, Tensor):
        result.flags.writeable = not any(is_alias(result.base, x) for x in copies)
    return result


def _edges(inputs: Any) -> Any:
    """An alias has no place in the graph, so autograd is given the copy's own edge."""
    if isinstance(inputs, Tensor):
        inputs = [inputs]
    with on_the_wrapper():
        return tuple(get_gradient_edge(x) if type(x) is DenseCopy else x for x in inputs)


class DenseCopy(Tensor):
    """Every function that only reads it sees a plain tensor."""

    # For one element of a SparseTensor: that tensor and the subscript.
    _home: tuple[Tensor, Any] | None = None

    @classmethod
    @eager_only
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ON_THE_OBJECT and all(issubclass(cls, kind) for kind in types):
            with on_the_wrapper():
                return func(*args, **kwargs)
        writes = _writes_to_first_argument(func) or kwargs.get("inplace")
        target = args[0] if args else next(iter(kwargs.values()), None)
        if (writes and _holds_copy(kwargs.get("tensor", target))) or _holds_copy(kwargs.get("out")):
            raise RuntimeError(LOST_WRITE)
        if func is torch.autograd.grad:
            args = args[0], _edges(args[1]), *args[2:]
        copies: list[Tensor] = []
        args, kwargs = _unwrapped(tuple(args), copies), {name: _unwrapped(x, copies) for name, x in kwargs.items()}
        if not copies:  # torch found one in a kind of container that is not searched here.
            with on_the_wrapper():
                return func(*args, **kwargs)
        # A few functions, such as an embedding with max_norm, write without saying so in their names.
        versions = [0 if x.is_inference() else version_of(x) for x in copies]
        result = func(*args, **kwargs)
        if versions != [0 if x.is_inference() else version_of(x) for x in copies]:
            raise RuntimeError(LOST_WRITE)
        return _guarded(result, copies)


def _augmented(symbol: str) -> Callable[..., Any]:
    @eager_only
    def operate(self: DenseCopy, other: Any) -> Any:
        # `A[i, j] += v` must work, and Python begins it with this operator on the element.
        if self._home is None:
            raise RuntimeError(LOST_WRITE)
        tensor, key = self._home
        tensor[key] = getattr(tensor[key].clone(), f"__i{symbol}__")(other)
        return tensor[key]

    return operate


for _symbol in AUGMENTED:
    setattr(DenseCopy, f"__i{_symbol}__", _augmented(_symbol))


def as_dense_view(fresh: Tensor, home: tuple[Tensor, Any] | None = None) -> Tensor:
    """Mark a tensor that nothing else refers to as one that dense torch would have returned as a view."""
    if type(fresh) is not Tensor:
        raise NotImplementedError("a compiled graph cannot refuse writes to a copy where dense torch gives a view")
    fresh.__class__ = DenseCopy
    if home is not None:
        fresh._home = home  # type: ignore[attr-defined]
    return fresh


def readable(tensor: Tensor) -> Tensor:
    """A plain alias of a copy, for code that does not write. Other tensors pass through."""
    return tensor.as_subclass(Tensor) if type(tensor) is DenseCopy else tensor
