"""A dense result that dense torch would have made a view, such as a diagonal. Writing to it raises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparsum._autograd.primitive import is_traced, transforms_active
from sparsum._tensor.dispatch import METADATA, eager_only

LOST_WRITE = (
    "this tensor is a copy where dense torch gives a view, so the write would not reach the original: "
    "assign to the original in one step (A[i, j] = v), or clone() this tensor first"
)
AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


def _writes(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


class DenseCopy(Tensor):
    """Every function that only reads it sees a plain tensor, and returns plain tensors."""

    @classmethod
    @eager_only
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA and all(issubclass(cls, kind) for kind in types):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(kwargs.get("out"), cls) or (isinstance(target, cls) and _writes(func, kwargs)):
            raise RuntimeError(LOST_WRITE)
        args, kwargs = tree_map_only(cls, lambda x: x.as_subclass(Tensor), (args, kwargs))
        return func(*args, **kwargs)


def _augmented(symbol: str) -> Callable[..., Any]:
    def operate(self: DenseCopy, other: Any) -> Any:
        # `A[i, j] += v` reads an element, changes it and assigns it, so a scalar gives a new one, as a number does.
        if self.dim():
            raise RuntimeError(LOST_WRITE)
        return getattr(self.clone(), f"__i{symbol}__")(other)

    return operate


for _symbol in AUGMENTED:
    setattr(DenseCopy, f"__i{_symbol}__", _augmented(_symbol))


def as_dense_view(dense: Tensor) -> Tensor:
    return dense if is_traced(dense) or transforms_active() else dense.as_subclass(DenseCopy)
